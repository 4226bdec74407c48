package server_test

import (
	"strings"
	"testing"

	"connectrpc.com/connect/v2"

	"github.com/bobbin-run/bobbin/api/client"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

func TestRequestSize(t *testing.T) {
	s := startSite(t, settings(t))
	_, err := s.admin.Jobs.GetJob(s.ctx, &v1.GetJobRequest{Job: strings.Repeat("1", 1<<20)})
	wantCode(t, err, connect.CodeResourceExhausted, "1048576")

	stage := stageOn("none")
	for range 2000 {
		stage.Items = append(stage.Items, strings.Repeat("x", 1000))
	}
	s.submit(s.admin, stage)
	_, err = s.admin.Jobs.SubmitJob(s.ctx, &v1.SubmitJobRequest{Key: strings.Repeat("x", client.MaxMessage)})
	wantCode(t, err, connect.CodeResourceExhausted, "67108864")
}

func TestRateIsPerUser(t *testing.T) {
	c := settings(t)
	// A burst of one call, and no second one within the test.
	c.UserRate = 1e-4
	s := startSite(t, c)
	ana := s.as(s.addUser("ana"))
	_, err := s.admin.Users.WhoAmI(s.ctx, &v1.WhoAmIRequest{})
	wantCode(t, err, connect.CodeResourceExhausted, "--user-rate")
	must(ana.Users.WhoAmI(s.ctx, &v1.WhoAmIRequest{}))
}

func TestOpenCallsArePerUser(t *testing.T) {
	s := startSite(t, settings(t))
	ana := s.as(s.addUser("ana"))
	request := &v1.WatchJobRequest{Job: s.submit(ana, stageOn("none"))}
	for range 1000 {
		must(must(ana.Jobs.WatchJob(s.ctx, request)).Receive())
	}
	_, err := ana.Users.WhoAmI(s.ctx, &v1.WhoAmIRequest{})
	wantCode(t, err, connect.CodeResourceExhausted, "1000 calls open")
	must(s.admin.Users.WhoAmI(s.ctx, &v1.WhoAmIRequest{}))
}

func TestUploadQuotaIsPerUserAndOutlastsARestart(t *testing.T) {
	c := settings(t)
	c.UploadQuota = 1 << 20
	s := startSite(t, c)
	token := s.addUser("ana")
	must(s.upload(s.as(token), strings.Repeat("a", 600<<10)))
	s.stop()
	s = startSite(t, c)
	_, err := s.upload(s.as(token), strings.Repeat("b", 600<<10))
	wantCode(t, err, connect.CodeResourceExhausted, "quota of 1 MiB.*--upload-quota")
	// The refused upload is not charged.
	must(s.upload(s.as(token), strings.Repeat("c", 300<<10)))
	must(s.upload(s.admin, strings.Repeat("b", 600<<10)))
}
