// Package outputs keeps on a node the outputs that later stages read, until their job ends.
//
// They survive a restart of the agent. They are not flushed: each part is checked against its digest
// as it is read, and one that a crash damaged makes its producer run again.
package outputs

import (
	"crypto/sha256"
	"encoding/gob"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/id"
	"github.com/bobbin-run/bobbin/api/tree"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

const (
	contentName  = "out"
	manifestName = "manifest.1"
)

// Store is the directory of kept outputs: JOB/ATTEMPT/out.
type Store struct {
	Dir string
}

// part is one top-level entry of an output.
type part struct {
	Name, Digest string
}

func (s Store) dirOf(attempt id.Attempt) string {
	return filepath.Join(s.Dir, attempt.Task.Job.String(), attempt.String())
}

// Take moves a finished task's `out` into the store, and returns where it is now. It can be repeated.
func (s Store) Take(attempt id.Attempt, taskDir string) (string, error) {
	content := filepath.Join(s.dirOf(attempt), contentName)
	if _, err := os.Lstat(content); err == nil {
		return content, nil
	}
	out := filepath.Join(taskDir, contentName)
	if present, err := Present(out); err != nil {
		return "", err
	} else if !present {
		return content, os.MkdirAll(content, 0o700)
	}
	if err := os.MkdirAll(s.dirOf(attempt), 0o700); err != nil {
		return "", err
	}
	return content, os.Rename(out, content)
}

// Present reports whether a finished task left anything in its `out`, which it may have replaced with a link.
func Present(out string) (bool, error) {
	info, err := os.Lstat(out)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	if !info.IsDir() {
		return false, failure.Errorf(v1.Failure_BAD_OUTPUT, "/task/out is no longer a directory: write into it instead of replacing it")
	}
	dir, err := os.Open(out)
	if err != nil {
		return false, err
	}
	defer dir.Close()
	if _, err = dir.Readdirnames(1); errors.Is(err, io.EOF) {
		return false, nil
	}
	return err == nil, err
}

// Commit records the digests of an output that was taken. With partitions, each entry must be named for one.
func (s Store) Commit(attempt id.Attempt, partitions int32) (*v1.Output, error) {
	content := filepath.Join(s.dirOf(attempt), contentName)
	names, err := os.ReadDir(content)
	if err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(content)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	output, whole := &v1.Output{OnNode: true}, sha256.New()
	var parts []part
	for _, entry := range names {
		name := entry.Name()
		if number, ok := partitionOf(name); partitions > 0 && (!ok || number >= partitions) {
			return nil, failure.Errorf(v1.Failure_BAD_OUTPUT,
				"out/%s is named for none of the %d tasks that take partitions of it: name it 0 to %d, with any extension", name, partitions, partitions-1)
		}
		summary, err := tree.NewWriter(io.Discard).Add(root, name, name)
		if err != nil {
			return nil, failure.Errorf(v1.Failure_BAD_OUTPUT, "cannot read the output: %v", err)
		}
		parts = append(parts, part{name, summary.Digest})
		output.Bytes += summary.Bytes
		fmt.Fprintf(whole, "%q %s\n", name, summary.Digest)
	}
	output.Digest = hex.EncodeToString(whole.Sum(nil))
	// Names need not be UTF-8, which JSON would change.
	manifest, err := os.Create(filepath.Join(s.dirOf(attempt), manifestName))
	if err != nil {
		return nil, err
	}
	return output, errors.Join(gob.NewEncoder(manifest).Encode(parts), manifest.Close())
}

// partitionOf reads the number in names like 3, 00003 and 3.parquet.
func partitionOf(name string) (int32, bool) {
	digits, _, _ := strings.Cut(name, ".")
	number, err := strconv.ParseUint(digits, 10, 31)
	return int32(number), err == nil
}

// Pack adds a committed output to a stream, as a directory named by its task's index.
// Given a partition, it adds only the entries named for that.
func (s Store) Pack(w *tree.Writer, attempt id.Attempt, partition *int32) error {
	root, err := os.OpenRoot(s.dirOf(attempt))
	if err != nil {
		return err
	}
	defer root.Close()
	manifest, err := root.Open(manifestName)
	if err != nil {
		return err
	}
	defer manifest.Close()
	var parts []part
	if err := gob.NewDecoder(manifest).Decode(&parts); err != nil {
		return err
	}
	// An empty directory stands for an output that has nothing for this reader.
	index := strconv.Itoa(attempt.Task.Index)
	if err := w.AddDir(index); err != nil {
		return err
	}
	for _, p := range parts {
		if number, _ := partitionOf(p.Name); partition != nil && number != *partition {
			continue
		}
		summary, err := w.Add(root, path.Join(contentName, p.Name), path.Join(index, p.Name))
		if err != nil {
			return err
		}
		if summary.Digest != p.Digest {
			return fmt.Errorf("%q has changed since it was committed", p.Name)
		}
	}
	return nil
}

// RemoveJob deletes a job's outputs.
func (s Store) RemoveJob(job string) error { return os.RemoveAll(filepath.Join(s.Dir, job)) }
