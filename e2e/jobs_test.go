package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/rogpeppe/go-internal/testscript"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	reflection "google.golang.org/grpc/reflection/grpc_reflection_v1"

	"github.com/bobbin-run/bobbin/api/client"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/e2e/harness"
	"github.com/bobbin-run/bobbin/internal/config"
)

// project  sets $PROJECT to the repository's root, for its examples and its manual
var _ = define("project", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 0, "project")
	root, err := filepath.Abs("..")
	ts.Check(err)
	ts.Setenv("PROJECT", root)
})

// reflect  lists the manager's services with grpc-go, as grpcurl does
var _ = define("reflect", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 0, "reflect")
	settings, err := config.ReadClient(ts.Getenv("BOBBIN_CONFIG"))
	ts.Check(err)
	trust := &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	trust.RootCAs.AppendCertsFromPEM([]byte(settings.CA))
	connection, err := grpc.NewClient(settings.Address, grpc.WithTransportCredentials(credentials.NewTLS(trust)))
	ts.Check(err)
	defer connection.Close()
	ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+settings.Token)
	stream, err := reflection.NewServerReflectionClient(connection).ServerReflectionInfo(ctx)
	ts.Check(err)
	ts.Check(stream.Send(&reflection.ServerReflectionRequest{MessageRequest: &reflection.ServerReflectionRequest_ListServices{}}))
	list, err := stream.Recv()
	ts.Check(err)
	for _, service := range list.GetListServicesResponse().GetService() {
		ts.Check(stream.Send(&reflection.ServerReflectionRequest{
			MessageRequest: &reflection.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: service.GetName()},
		}))
		described, err := stream.Recv()
		ts.Check(err)
		fmt.Fprintf(ts.Stdout(), "%s in %d files\n", service.GetName(), len(described.GetFileDescriptorResponse().GetFileDescriptorProto()))
	}
})

// watch JOB REVISION UNTIL  prints a job's changes after a revision, and breaks off after the message that has the text UNTIL
var _ = define("watch", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 3, "watch JOB REVISION UNTIL")
	after, err := strconv.ParseInt(args[1], 10, 64)
	ts.Check(err)
	settings, err := config.ReadClient(ts.Getenv("BOBBIN_CONFIG"))
	ts.Check(err)
	manager, err := client.New(settings)
	ts.Check(err)
	defer manager.Close()
	ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
	defer cancel()
	stream, err := manager.Jobs.WatchJob(ctx, &v1.WatchJobRequest{Job: args[0], AfterRevision: after})
	ts.Check(err)
	defer stream.Close()
	for text := ""; !strings.Contains(text, args[2]); {
		change, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			ts.Fatalf("the watch ended before %q", args[2])
		}
		ts.Check(err)
		text = ""
		for _, attempt := range change.GetAttempts() {
			text += fmt.Sprintln(attempt.GetId(), attempt.GetState())
		}
		text += fmt.Sprintln("revision", change.GetRevision(), "outcome", change.GetJob().GetOutcome())
		fmt.Fprint(ts.Stdout(), text)
	}
})
