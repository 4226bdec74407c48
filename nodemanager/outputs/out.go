package outputs

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"syscall"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/tree"
	"github.com/bobbin-run/bobbin/api/units"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// Out is the /task/out of a task that has ended. The task may have made anything of it.
type Out struct {
	Path string
	// Limit is the task's scratch space, which files with holes could otherwise exceed without bound.
	Limit int64
}

// Empty refuses an `out` that the task replaced with a link or a file.
func (o Out) Empty() (bool, error) {
	names, err := o.list(1)
	return len(names) == 0, err
}

func (o Out) names() ([]string, error) {
	names, err := o.list(tree.MaxEntries + 1)
	slices.Sort(names)
	return names, err
}

func (o Out) list(most int) ([]string, error) {
	dir, err := os.OpenFile(o.Path, os.O_RDONLY|syscall.O_DIRECTORY|syscall.O_NOFOLLOW, 0)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case errors.Is(err, syscall.ENOTDIR), errors.Is(err, syscall.ELOOP):
		return nil, failure.Errorf(v1.Failure_BAD_OUTPUT, "/task/out is no longer a directory: write into it instead of replacing it")
	case err != nil:
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(most)
	if errors.Is(err, io.EOF) {
		return nil, nil
	}
	return names, err
}

// Pack writes all of it as a tar stream.
func (o Out) Pack(w io.Writer) (tree.Summary, error) {
	bounded := o.bound(w)
	summary, err := tree.Pack(bounded, o.Path)
	return summary, bounded.explain(err)
}

type boundedWriter struct {
	w              io.Writer
	written, limit int64
	// err is the writer's own, as opposed to the tree's.
	err error
}

func (o Out) bound(w io.Writer) *boundedWriter { return &boundedWriter{w: w, limit: o.Limit} }

func (b *boundedWriter) Write(p []byte) (n int, err error) {
	// Twice, since a tar spends more on an empty file than a disk does.
	if b.written+int64(len(p)) > 2*b.limit {
		b.err = failure.Errorf(v1.Failure_BAD_OUTPUT, "the output, with the holes in its files, is larger than the task's disk of %s: raise disk", units.FormatBytes(b.limit))
		return 0, b.err
	}
	n, b.err = b.w.Write(p)
	b.written += int64(n)
	return n, b.err
}

func (b *boundedWriter) explain(err error) error {
	if err == nil || b.err != nil {
		return b.err
	}
	return failure.Errorf(v1.Failure_BAD_OUTPUT, "cannot read the output: %v", err)
}
