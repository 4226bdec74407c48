// Package outputs keeps on a node the outputs that later stages read, until their job ends.
//
// Each is one file of tar entries, so nothing that a task made lies on the node as a link or a program.
// They survive a restart of the agent. They are not flushed: each part is checked as it is read,
// and one that a crash damaged makes its producer run again.
package outputs

import (
	"cmp"
	"crypto/sha256"
	"encoding/gob"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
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

// The 1 is the format's version.
const (
	contentSuffix  = ".1.tar"
	manifestSuffix = ".1.manifest"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Store is the directory of kept outputs, with one directory for each job.
type Store struct {
	Dir string
}

// part is where one top-level entry of an output is in its file. The first is the directory that holds the rest.
type part struct {
	Partition      int32
	Offset, Length int64
	CRC            uint32
}

const (
	forAll  = -1
	forNone = -2
)

func (s Store) path(attempt id.Attempt) string {
	return filepath.Join(s.Dir, attempt.Task.Job.String(), attempt.String())
}

// Keep packs a finished task's `out`. With partitions, each entry must be named for one. It can be repeated.
func (s Store) Keep(attempt id.Attempt, out Out, partitions int32) (output *v1.Output, err error) {
	names, err := out.names()
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if number := partitionOf(name); partitions > 0 && (number < 0 || number >= partitions) {
			return nil, failure.Errorf(v1.Failure_BAD_OUTPUT,
				"out/%s is named for none of the %d tasks that take partitions of it: name it 0 to %d, with any extension", name, partitions, partitions-1)
		}
	}
	if err := os.MkdirAll(filepath.Dir(s.path(attempt)), 0o700); err != nil {
		return nil, err
	}
	var parts []part
	err = replace(s.path(attempt)+contentSuffix, func(w io.Writer) (err error) {
		output, parts, err = pack(w, out, strconv.Itoa(attempt.Task.Index), names)
		return err
	})
	if err != nil {
		return nil, err
	}
	return output, replace(s.path(attempt)+manifestSuffix, func(w io.Writer) error { return gob.NewEncoder(w).Encode(parts) })
}

// replace leaves the old file whole meanwhile: a restarted agent repeats a commit whose output may already be being read.
func replace(path string, write func(io.Writer) error) error {
	file, err := os.Create(path + ".new")
	if err != nil {
		return err
	}
	if err := cmp.Or(write(file), file.Close()); err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	return os.Rename(file.Name(), path)
}

func pack(file io.Writer, out Out, index string, names []string) (*v1.Output, []part, error) {
	var parts []part
	crc, counted := crc32.New(castagnoli), out.bound(file)
	w := tree.NewWriter(io.MultiWriter(counted, crc))
	endPart := func(partition int32, offset int64) error {
		err := w.Cut()
		parts = append(parts, part{partition, offset, counted.written - offset, crc.Sum32()})
		crc.Reset()
		return err
	}
	if err := errors.Join(w.AddDir(index), endPart(forAll, 0)); err != nil {
		return nil, nil, err
	}
	output, whole := &v1.Output{OnNode: true}, sha256.New()
	if len(names) > 0 {
		root, err := os.OpenRoot(out.Path)
		if err != nil {
			return nil, nil, err
		}
		defer root.Close()
		for _, name := range names {
			offset := counted.written
			summary, err := w.Add(root, name, path.Join(index, name))
			if err == nil {
				err = endPart(partitionOf(name), offset)
			}
			if err != nil {
				return nil, nil, counted.explain(err)
			}
			output.Bytes += summary.Bytes
			fmt.Fprintf(whole, "%q %s\n", name, summary.Digest)
		}
	}
	output.Digest = hex.EncodeToString(whole.Sum(nil))
	return output, parts, nil
}

// partitionOf reads the number in names like 3, 00003 and 3.parquet.
func partitionOf(name string) int32 {
	digits, _, _ := strings.Cut(name, ".")
	number, err := strconv.ParseUint(digits, 10, 31)
	if err != nil {
		return forNone
	}
	return int32(number)
}

// Copy writes a kept output's tar entries, under a directory named by its task's index, without an end marker.
// Given a partition, it writes only the entries named for that.
func (s Store) Copy(w io.Writer, attempt id.Attempt, partition *int32) error {
	parts, err := s.manifest(attempt)
	if err != nil {
		return err
	}
	file, err := os.Open(s.path(attempt) + contentSuffix)
	if err != nil {
		return err
	}
	defer file.Close()
	buffer := make([]byte, 32<<10)
	for _, p := range parts {
		if partition != nil && p.Partition != forAll && p.Partition != *partition {
			continue
		}
		// Checked first, so that the reader sees a lost output and not a damaged archive.
		crc := crc32.New(castagnoli)
		if n, err := io.CopyBuffer(crc, io.NewSectionReader(file, p.Offset, p.Length), buffer); err != nil {
			return err
		} else if n != p.Length || crc.Sum32() != p.CRC {
			return errors.New("it has changed since it was committed")
		}
		if _, err := io.CopyBuffer(w, io.NewSectionReader(file, p.Offset, p.Length), buffer); err != nil {
			return err
		}
	}
	return nil
}

func (s Store) manifest(attempt id.Attempt) (parts []part, err error) {
	file, err := os.Open(s.path(attempt) + manifestSuffix)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	err = gob.NewDecoder(file).Decode(&parts)
	return parts, err
}

// RemoveJob deletes a job's outputs.
func (s Store) RemoveJob(job string) error { return os.RemoveAll(filepath.Join(s.Dir, job)) }

// Prune deletes the outputs of every job that is not claimed.
func (s Store) Prune(claimed func(job string) bool) error {
	jobs, err := os.ReadDir(s.Dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	for _, job := range jobs {
		if !claimed(job.Name()) {
			err = errors.Join(err, s.RemoveJob(job.Name()))
		}
	}
	return err
}
