package unpack

import (
	"errors"
	"io/fs"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bobbin-run/bobbin/api/tree"
)

const (
	// Idle directories are closed whenever sweepStep more have been opened. If maxBusy cannot be,
	// the reader of the archive waits for the writers.
	sweepStep, maxBusy = 16, 128
	// maxQueuedNames bounds what one directory remembers of its jobs.
	maxQueuedNames = 8192
	// maxLinkHops is Linux's own limit.
	maxLinkHops = 40
)

// directory is open and writable. Its parent is open too.
type directory struct {
	folder
	parent   *directory
	path     string
	children map[string]*directory
	// modified is set when the directory is closed, unless it is zero.
	modified time.Time
	// queued has the names that its unfinished jobs may still create.
	queued map[string]struct{}
	jobs   atomic.Int32
}

// directories keeps the few that an archive is filling open. The others have their final mode and
// time, and are opened again if the archive comes back to them; so the disk is the only record of
// the tree, and memory does not grow with it.
type directories struct {
	*builder
	root, last    *directory
	open, sweepAt int
}

func (d *directory) at(name string) place { return place{d.folder, name, join(d.path, name)} }

// walk says how to treat a part of a path that is not a directory yet.
type walk struct {
	entry  string // for messages
	create bool
	hops   int
}

// errMissing is the result of a walk that may not create what it lacks.
var errMissing = errors.New("no such directory")

// find opens the directory at the path p below from. It follows links itself, as tar would let the
// kernel do, but refuses those that lead outside.
func (s *directories) find(from *directory, p string, w *walk) (dir *directory, err error) {
	dir = from
	for name := range strings.SplitSeq(p, "/") {
		switch name {
		case "", ".":
		case "..":
			if dir = dir.parent; dir == nil {
				return nil, leadsOutside(w.entry)
			}
		default:
			if dir, err = s.step(dir, name, w); err != nil {
				return nil, err
			}
		}
	}
	return dir, nil
}

func leadsOutside(entry string) error {
	return badSource("unsafe archive: %s goes through a link that leads outside it", shown(entry))
}

func (s *directories) step(parent *directory, name string, w *walk) (*directory, error) {
	if dir := parent.children[name]; dir != nil {
		return dir, nil
	}
	if err := s.await(parent, name); err != nil {
		return nil, err
	}
	at := parent.at(name)
	found, err := parent.lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist) && w.create:
		if err := s.countEntry(); err != nil {
			return nil, err
		}
		return s.create(parent, name)
	case errors.Is(err, fs.ErrNotExist):
		return nil, errMissing
	case err != nil:
		return nil, writeError(at.path, err)
	case found.kind == kindDirectory:
		return s.reopen(parent, name, found)
	case found.kind != kindSymlink:
		return nil, badSource("the archive has %s, but %s is not a directory: rename one of them", shown(w.entry), shown(at.path))
	}
	target, err := parent.readlink(name)
	if err != nil {
		return nil, readError(at.path, err)
	}
	if path.IsAbs(target) {
		return nil, leadsOutside(w.entry)
	}
	if w.hops++; w.hops > maxLinkHops {
		return nil, badSource("%s in the archive goes through a loop of links", shown(w.entry))
	}
	return s.find(parent, target, w)
}

// declare opens a directory that has an entry of its own, and so replaces a file or a link.
func (s *directories) declare(parent *directory, name string) (*directory, error) {
	if dir := parent.children[name]; dir != nil {
		return dir, nil
	}
	if err := s.await(parent, name); err != nil {
		return nil, err
	}
	found, err := parent.lstat(name)
	switch {
	case err == nil && found.kind == kindDirectory:
		return s.reopen(parent, name, found)
	case err == nil, errors.Is(err, fs.ErrNotExist):
		return s.create(parent, name)
	}
	return nil, writeError(join(parent.path, name), err)
}

func (s *directories) create(parent *directory, name string) (*directory, error) {
	at := parent.at(name)
	if len(at.path) > tree.MaxPath {
		return nil, tooLong(at.path)
	}
	if err := s.room.take(entryCost + blockSize); err != nil {
		return nil, err
	}
	if err := s.claim(at, func() error { return parent.mkdir(name, s.Access.openMode()) }); err != nil {
		return nil, err
	}
	s.tally.add(kindDirectory, at.path, 0, 0)
	return s.enter(parent, name)
}

func (s *directories) reopen(parent *directory, name string, found status) (*directory, error) {
	dir, err := s.enter(parent, name)
	if err != nil {
		return nil, err
	}
	if !s.top.hadContents { // or it may be the user's own, whose time should move
		dir.modified = found.modified
	}
	if s.Access == ReadOnly {
		err = dir.chmod(s.Access.openMode())
	}
	return dir, writeError(dir.path, err)
}

func (s *directories) enter(parent *directory, name string) (*directory, error) {
	p := join(parent.path, name)
	f, err := parent.open(name)
	if err != nil {
		return nil, writeError(p, err)
	}
	if parent.children == nil {
		parent.children = map[string]*directory{}
	}
	dir := &directory{folder: f, parent: parent, path: p}
	parent.children[strings.Clone(name)] = dir
	s.open++
	return dir, nil
}

// await returns when no job can still create name, so that the disk tells the truth about it.
func (s *directories) await(dir *directory, name string) error {
	if _, queued := dir.queued[name]; !queued && len(dir.queued) < maxQueuedNames {
		return nil
	}
	clear(dir.queued)
	if dir.jobs.Load() == 0 {
		return nil
	}
	return s.queue.wait()
}

// vacate lets go of whatever has the name, which a file or a link is about to take.
func (s *directories) vacate(dir *directory, name string) error {
	child := dir.children[name]
	if child == nil {
		return s.await(dir, name)
	}
	if err := s.queue.wait(); err != nil {
		return err
	}
	return s.closeIdle(child, nil)
}

// enqueue has a writer run the job that creates name.
func (s *directories) enqueue(dir *directory, name string, job func() error) {
	if dir.queued == nil {
		dir.queued = map[string]struct{}{}
	}
	dir.queued[strings.Clone(name)] = struct{}{}
	dir.jobs.Add(1)
	s.queue.add(func() error {
		defer dir.jobs.Add(-1)
		return job()
	})
}

// sweep keeps the number of open directories small. It must run between entries.
func (s *directories) sweep() error {
	if s.open < s.sweepAt {
		return nil
	}
	s.queue.flush()
	err := s.closeIdle(s.root, s.last)
	if err == nil && s.open > maxBusy+strings.Count(s.last.path, "/") {
		if err = s.queue.wait(); err == nil {
			err = s.closeIdle(s.root, s.last)
		}
	}
	s.sweepAt = s.open + sweepStep
	return err
}

// closeIdle finishes dir and those below it, except keep, those with jobs, and their ancestors.
func (s *directories) closeIdle(dir, keep *directory) error {
	for _, child := range dir.children {
		if err := s.closeIdle(child, keep); err != nil {
			return err
		}
	}
	if dir == keep || len(dir.children) > 0 || dir.jobs.Load() > 0 {
		return nil
	}
	var err error
	if !dir.modified.IsZero() {
		err = dir.setModified(dir.modified)
	}
	if err == nil && (s.Access == ReadOnly || s.masked) {
		err = dir.chmod(s.Access.mode(true))
	}
	s.abandon(dir)
	return writeError(dir.path, err)
}

// abandon closes dir and those below it as they are. The root is the caller's to close.
func (s *directories) abandon(dir *directory) {
	for _, child := range dir.children {
		s.abandon(child)
	}
	if dir != s.root {
		dir.Close()
		delete(dir.parent.children, path.Base(dir.path))
		s.open--
	}
}
