package containerd

import (
	"context"

	"github.com/bobbin-run/bobbin/api/failure"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

type preparedImage struct {
	view, layers  string
	env           []string
	users, groups string
}

func snapshotLabel(snapshotter string) string { return "containerd.io/gc.ref.snapshot." + snapshotter }

func (r *Runtime) prepareImage(_ context.Context, name string) (*preparedImage, error) {
	return nil, failure.Errorf(v1.Failure_NODE_FAULT, "image %s is not on the node", name)
}
