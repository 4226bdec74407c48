package nodemanager

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bobbin-run/bobbin/api/id"
	"github.com/bobbin-run/bobbin/localizer/cache"
	"github.com/bobbin-run/bobbin/nodemanager/link"
	"github.com/bobbin-run/bobbin/nodemanager/outputs"
)

// The fixture is the directory of an agent of the first release, between a job's two stages. It is never regenerated.
func TestDirectoryOfFormat1IsRead(t *testing.T) {
	dir := t.TempDir()
	if output, err := exec.Command("tar", "-xzf", "testdata/agent-1.tar.gz", "-C", dir).CombinedOutput(); err != nil {
		t.Fatalf("tar: %v: %s", err, output)
	}
	records, err := openRecords(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer records.Close()
	saved, err := loadRecords(dir, records)
	if err != nil || len(saved.Applications) != 1 || len(saved.Containers) != 1 || len(saved.Containers[0].Entries) != 2 {
		t.Fatalf("records: %v, %v", saved, err)
	}
	if membership, err := link.LoadMembership(dir, ""); err != nil || membership.Name() != "node-1" {
		t.Errorf("identity: %v", err)
	}
	_, instanceErr := loadInstance(filepath.Join(dir, "instance"))
	_, certificateErr := loadCertificate(filepath.Join(dir, "node.pem"), "node-1")
	if setAside, _ := filepath.Glob(dir + "/*.damaged-*"); len(setAside) > 0 || instanceErr != nil || certificateErr != nil {
		t.Errorf("set aside %v, with %v and %v", setAside, instanceErr, certificateErr)
	}

	job, _ := id.ParseJob(saved.Applications[0].Job)
	var packed bytes.Buffer
	err = outputs.Store{Dir: filepath.Join(dir, "outputs")}.Copy(&packed, id.Attempt{Task: id.Task{Job: job, Stage: "a"}}, nil)
	if err != nil || !strings.Contains(packed.String(), "kept\n") {
		t.Errorf("kept output: %v", err)
	}

	disk := &cache.Dir{Path: filepath.Join(dir, "cache")}
	entries, err := disk.Open()
	if err != nil || len(entries) != 1 || entries[0].User != "admin" || entries[0].SourceBytes != 8 {
		t.Fatalf("cache: %v, %v", entries, err)
	}
	if err := errors.Join(disk.Close(), os.WriteFile(entries[0].Path()+"/meta.json", []byte(`{"format": 2}`), 0o600)); err != nil {
		t.Fatal(err)
	}
	defer disk.Close()
	if _, err := disk.Open(); !errors.Is(err, cache.ErrNewer) {
		t.Errorf("a newer meta.json gave %v", err)
	}
}
