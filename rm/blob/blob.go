// Package blob keeps uploads, logs and outputs in a directory, by owner and digest.
// A blob is durable once Write has returned, which is before any record names it.
package blob

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/internal/atomicfile"
)

var digestForm = regexp.MustCompile(`^[0-9a-f]{64}$`)

// Shelf is a user's uploads or, if Job is set, the results of one job, which go when it is deleted.
type Shelf struct {
	Owner, Job string
}

// Store is a directory of blobs: OWNER/uploads/DIGEST and OWNER/jobs/JOB/DIGEST.
type Store struct {
	dir string
	// quota bounds each user's uploads.
	quota int64
	usage usage
	// sweeping keeps a blob from being written or kept between Sweep's look at it and its removal.
	sweeping sync.RWMutex
}

// Open opens or creates a store, and drops what was half written.
func Open(dir string, quota int64) (*Store, error) {
	s := &Store{dir: filepath.Clean(dir), quota: quota, usage: usage{byUser: map[string]int64{}}}
	if err := os.RemoveAll(s.partial()); err != nil {
		return nil, err
	}
	return s, errors.Join(os.MkdirAll(s.partial(), 0o700), atomicfile.SyncDir(filepath.Dir(s.dir)))
}

// PartialDir holds what is being written, under a name that no user can have.
const PartialDir = ".partial"

func (s *Store) partial() string { return filepath.Join(s.dir, PartialDir) }

func (s *Store) path(shelf Shelf) string {
	if shelf.Job == "" {
		return filepath.Join(s.dir, shelf.Owner, "uploads")
	}
	return filepath.Join(s.dir, shelf.Owner, "jobs", shelf.Job)
}

// Write stores all of content.
func (s *Store) Write(shelf Shelf, content io.Reader) (*v1.Blob, error) {
	file, err := os.CreateTemp(s.partial(), "")
	if err != nil {
		return nil, err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	hash, metered := sha256.New(), &meter{store: s, shelf: shelf, file: file, unchecked: checkEvery}
	defer metered.refund()
	if err := metered.take(fileOverhead); err != nil {
		return nil, err
	}
	size, err := io.Copy(io.MultiWriter(metered, hash), content)
	if err != nil {
		return nil, err
	}
	blob, dir := &v1.Blob{Sha256: hex.EncodeToString(hash.Sum(nil)), Size: size}, s.path(shelf)
	if err := errors.Join(os.MkdirAll(dir, 0o700), file.Sync()); err != nil {
		return nil, err
	}
	s.sweeping.RLock()
	_, absent := os.Lstat(filepath.Join(dir, blob.Sha256))
	if err = os.Rename(file.Name(), filepath.Join(dir, blob.Sha256)); err == nil && absent != nil {
		metered.charged = 0
	}
	s.sweeping.RUnlock()
	if err != nil {
		return nil, err
	}
	// Any of the directories may be new. Flushing one that is not costs little.
	for ; ; dir = filepath.Dir(dir) {
		if err := atomicfile.SyncDir(dir); err != nil {
			return nil, err
		} else if dir == s.dir {
			return blob, nil
		}
	}
}

// Read opens a blob. The error is fs.ErrNotExist if the shelf does not have it.
func (s *Store) Read(shelf Shelf, digest string) (*os.File, error) {
	if !digestForm.MatchString(digest) {
		return nil, fs.ErrNotExist
	}
	return os.Open(filepath.Join(s.path(shelf), digest))
}

// Keep reports whether a user has uploaded a blob, and if so keeps the next Sweep from removing it.
func (s *Store) Keep(owner, digest string) bool {
	s.sweeping.RLock()
	defer s.sweeping.RUnlock()
	now := time.Now()
	return digestForm.MatchString(digest) && os.Chtimes(filepath.Join(s.path(Shelf{Owner: owner}), digest), now, now) == nil
}

// RemoveJob deletes a job's results.
func (s *Store) RemoveJob(owner, job string) error { return os.RemoveAll(s.path(Shelf{owner, job})) }

// Jobs lists the shelves of jobs.
func (s *Store) Jobs() (shelves []Shelf) {
	paths, _ := fs.Glob(os.DirFS(s.dir), "*/jobs/*") // fails only for a bad pattern
	for _, path := range paths {
		parts := strings.Split(path, "/")
		shelves = append(shelves, Shelf{parts[0], parts[2]})
	}
	return shelves
}

// Sweep deletes the uploads that no job names, unless they were written or kept after a time.
func (s *Store) Sweep(before time.Time, named func(owner, digest string) bool) error {
	paths, err := fs.Glob(os.DirFS(s.dir), "*/uploads/*")
	for _, path := range paths {
		if parts := strings.Split(path, "/"); !named(parts[0], parts[2]) {
			err = errors.Join(err, s.removeIfOlder(filepath.Join(s.dir, path), before))
		}
	}
	return err
}

func (s *Store) removeIfOlder(path string, before time.Time) error {
	s.sweeping.Lock()
	defer s.sweeping.Unlock()
	info, err := os.Stat(path)
	if err != nil || !info.ModTime().Before(before) {
		return err
	}
	s.use(filepath.Base(filepath.Dir(filepath.Dir(path))), -charge(info.Size()))
	return os.Remove(path)
}
