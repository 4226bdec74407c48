package server

import (
	"context"
	"errors"
	"log/slog"
	"strings"

	"connectrpc.com/connect/v2"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	rpc "github.com/bobbin-run/bobbin/api/v1/v1connect"
	"github.com/bobbin-run/bobbin/internal/serve"
	"github.com/bobbin-run/bobbin/rm/auth"
	"github.com/bobbin-run/bobbin/rm/refusal"
	"github.com/bobbin-run/bobbin/statemachine"
)

const (
	people  = auth.User | auth.Admin
	drivers = people | auth.Driver
)

// allowed says who may make each call at all. The handlers check whose job, blob or entry it is.
var allowed = map[string]auth.Role{
	rpc.JobServiceSubmitJobProcedure:         people,
	rpc.JobServiceListJobsProcedure:          people,
	rpc.JobServiceRetryJobProcedure:          people,
	rpc.JobServiceDeleteJobProcedure:         people,
	rpc.JobServiceGetJobProcedure:            drivers,
	rpc.JobServiceListTasksProcedure:         drivers,
	rpc.JobServiceWaitJobProcedure:           drivers,
	rpc.JobServiceWatchJobProcedure:          drivers,
	rpc.JobServiceCancelJobProcedure:         drivers,
	rpc.JobServiceExplainJobProcedure:        drivers,
	rpc.JobServiceReadLogsProcedure:          drivers,
	rpc.JobServiceRequestContainersProcedure: drivers,
	rpc.JobServiceReleaseContainersProcedure: drivers,
	rpc.JobServiceRenewLeaseProcedure:        drivers,
	rpc.JobServiceCloseJobProcedure:          drivers,

	rpc.NodeServiceListNodesProcedure:   people,
	rpc.NodeServiceListCacheProcedure:   people,
	rpc.NodeServiceEvictCacheProcedure:  people,
	rpc.NodeServiceVerifyCacheProcedure: people,

	rpc.BlobServiceHasBlobProcedure:   people,
	rpc.BlobServiceWriteBlobProcedure: people | auth.Node,
	rpc.BlobServiceReadBlobProcedure:  drivers | auth.Worker,

	rpc.UserServiceAddUserProcedure:          auth.Admin,
	rpc.UserServiceListUsersProcedure:        auth.Admin,
	rpc.UserServiceSetCredentialProcedure:    people,
	rpc.UserServiceListCredentialsProcedure:  people,
	rpc.UserServiceRemoveCredentialProcedure: people,

	rpc.AgentServiceConnectProcedure:       auth.Node,
	rpc.AgentServiceAnswerProcedure:        auth.Node,
	rpc.AgentServiceGetCredentialProcedure: auth.Node,
}

type callerKey struct{}

// callerOf returns who makes a call. Connect's handlers can be given it in no other way.
func callerOf(ctx context.Context) auth.Caller { return ctx.Value(callerKey{}).(auth.Caller) }

// guard lets a call in, and turns its error into the API's.
func (m *manager) guard(next connect.ServerFunc) connect.ServerFunc {
	return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
		caller, known := m.auth.Identify(serve.Token(ctx))
		if known && caller.Job != "" {
			caller.User, known = m.owner(caller.Job)
		}
		switch {
		case !known:
			return connect.NewError(connect.CodeUnauthenticated, "the manager does not know this token")
		case strings.HasPrefix(spec.Procedure, "/grpc.reflection."):
		case allowed[spec.Procedure] == auth.Admin && caller.Role == auth.User:
			return connect.NewError(connect.CodePermissionDenied, "only administrators may do that")
		case allowed[spec.Procedure]&caller.Role == 0:
			return connect.NewError(connect.CodePermissionDenied, "this kind of token may not call "+spec.Procedure)
		}
		return apiError(ctx, spec, next(context.WithValue(ctx, callerKey{}, caller), spec, stream))
	}
}

// owner returns the user of a job that has not ended.
func (m *manager) owner(job string) (*v1.User, bool) {
	user, ok := m.owners.Load(job)
	if !ok {
		return nil, false
	}
	return user.(*v1.User), true
}

var codes = map[refusal.Kind]connect.Code{
	refusal.Invalid:    connect.CodeInvalidArgument,
	refusal.NotFound:   connect.CodeNotFound,
	refusal.WrongState: connect.CodeFailedPrecondition,
	refusal.Overloaded: connect.CodeResourceExhausted,
	refusal.Forbidden:  connect.CodePermissionDenied,
}

func apiError(ctx context.Context, spec connect.Spec, err error) error {
	if refused, ok := errors.AsType[*refusal.Error](err); ok {
		return connect.NewError(codes[refused.Kind], refused.Message)
	}
	if _, ok := errors.AsType[*connect.Error](err); ok || err == nil {
		return err
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return connect.NewError(connect.CodeDeadlineExceeded, "the call passed its timeout")
	}
	if errors.Is(err, statemachine.ErrStopped) || ctx.Err() != nil {
		return connect.NewError(connect.CodeUnavailable, "the call was broken off")
	}
	slog.Error("a call failed", "call", spec.Procedure, "cause", err)
	return connect.NewError(connect.CodeInternal, "the manager failed: "+err.Error())
}
