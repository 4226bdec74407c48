//go:build cgo

package resident

import (
	"context"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// unsupported refuses the calls that Bobbin has no use for.
type unsupported struct{}

func notSupported(what string) error {
	return status.Errorf(codes.Unimplemented, "bobbin-shim does not support %s: use the runtime io.containerd.runc.v2", what)
}

func (unsupported) Stats(context.Context, *taskapi.StatsRequest) (*taskapi.StatsResponse, error) {
	return nil, notSupported("metrics")
}

func (unsupported) Pause(context.Context, *taskapi.PauseRequest) (*emptypb.Empty, error) {
	return nil, notSupported("pausing")
}

func (unsupported) Resume(context.Context, *taskapi.ResumeRequest) (*emptypb.Empty, error) {
	return nil, notSupported("pausing")
}

func (unsupported) Checkpoint(context.Context, *taskapi.CheckpointTaskRequest) (*emptypb.Empty, error) {
	return nil, notSupported("checkpoints")
}

func (unsupported) Exec(context.Context, *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	return nil, notSupported("exec")
}

func (unsupported) ResizePty(context.Context, *taskapi.ResizePtyRequest) (*emptypb.Empty, error) {
	return nil, notSupported("terminals")
}

func (unsupported) Update(context.Context, *taskapi.UpdateTaskRequest) (*emptypb.Empty, error) {
	return nil, notSupported("changing limits")
}
