// Package unpack is the back half of the one-pass pipeline: it decodes a stream, and writes the
// file or directory that it holds. The stream may be hostile; nothing is written outside dst.
//
// Success means that the whole tree is there, with every file closed. Nothing is flushed, so the
// caller decides what survives a crash. After a failure dst is removed, unless it was there before.
//
// No function reads from its reader after it has returned. To keep that promise it waits for a Read
// in progress, so a Read that can block must return when ctx is cancelled, as an HTTP body's does.
//
// Errors of the reader and of Options.Room, and the cause of a cancelled ctx, are returned as they
// are. All others carry the reason BAD_SOURCE, NO_ROOM or NODE_FAULT, and never name dst.
package unpack

import (
	"context"
	"io"
	"os/exec"
	"path/filepath"
	"sync"

	"github.com/bobbin-run/bobbin/api/tree"
)

// Archive unpacks a tar or a zip, plain or under gzip, zstd, xz or bzip2, into the new directory
// dst. The content decides the format. A lone compressed file becomes the only file in dst.
func Archive(ctx context.Context, r io.Reader, dst string, o Options) (Summary, error) {
	return newRun(ctx, r, o).directory(dst, (*builder).addArchive)
}

// Tar is Archive for a stream known to be a plain tar, which may be empty. With Access Plain, dst
// may exist: entries then replace the files and links of the same name, and leave the rest.
func Tar(ctx context.Context, r io.Reader, dst string, o Options) (Summary, error) {
	return newRun(ctx, r, o).directory(dst, (*builder).addPlainTar)
}

// File writes r to the new file dst, in order. It copies nothing if r is an io.WriterTo.
func File(ctx context.Context, r io.Reader, dst string, o Options) (Summary, error) {
	return newRun(ctx, r, o).file(dst)
}

// run is what the goroutines of one call share.
type run struct {
	Options
	// The first cause given to fail is the call's error. Whatever goes wrong downstream of it, such
	// as an archive that seems cut off after a failed read, comes second and is dropped.
	ctx  context.Context
	fail context.CancelCauseFunc

	source     *source
	goroutines sync.WaitGroup
	room       room
	tally      tally
	// masked says that the umask may take bits from the mode that a file is created with.
	masked bool

	// Tests change these.
	openFolder func(path string) (folder, error)
	findTool   func(name string) (string, error)
	maxEntries int
}

func newRun(ctx context.Context, r io.Reader, o Options) *run {
	u := &run{Options: o, openFolder: openNative, findTool: exec.LookPath, maxEntries: tree.MaxEntries}
	u.ctx, u.fail = context.WithCancelCause(ctx)
	u.source = &source{run: u, reader: r}
	u.room.ask, u.room.expected = o.Room, o.Expected
	return u
}

// finish stops every goroutine, and returns the first error of the run.
func (u *run) finish(err error) error {
	if err != nil {
		u.fail(err)
	}
	err = context.Cause(u.ctx)
	u.fail(nil)
	u.goroutines.Wait()
	return err
}

func (u *run) file(dst string) (Summary, error) {
	parent, err := u.openFolder(filepath.Dir(dst))
	if err != nil {
		return Summary{}, u.finish(writeError(".", err))
	}
	defer parent.Close()
	at := place{parent, filepath.Base(dst), "."}
	if err := u.room.take(entryCost); err != nil {
		return Summary{}, u.finish(err)
	}
	u.masked = u.Access != Plain
	out, err := parent.create(at.name, u.Access.mode(u.Executable))
	if err != nil {
		return Summary{}, u.finish(writeError(at.path, err))
	}
	err = u.fillFile(out, at.path, entry{kind: kindOfFile(u.Executable)}, func(emit func([]byte) error) error {
		_, err := io.Copy(writeFunc(emit), u.source.reader)
		return err
	})
	if err = u.finish(err); err != nil {
		_ = parent.remove(at.name)
		return Summary{}, err
	}
	return u.tally.summary(), nil
}

func (u *run) directory(dst string, fill func(*builder) error) (Summary, error) {
	top, err := u.openTop(dst)
	if err != nil {
		return Summary{}, u.finish(err)
	}
	defer top.Close()
	b := newBuilder(u, top)
	if err = fill(b); err == nil {
		err = b.complete()
	}
	b.queue.stop()
	err = u.finish(err)
	b.dirs.abandon(b.dirs.root)
	switch {
	case err != nil:
		top.discard()
		return Summary{}, err
	case top.hadContents:
		return Summary{Files: u.tally.files.Load(), Bytes: u.tally.bytes.Load()}, nil
	}
	return u.tally.summary(), nil
}
