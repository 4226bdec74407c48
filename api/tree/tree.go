// Package tree packs files and directories into tar streams: uploads, task outputs, transfers
// between nodes and file:// directories. It stores nothing.
//
// The same tree with the same modification times always gives the same bytes: entries are sorted,
// owners are left out, times are whole seconds, and of a mode only "executable" is kept. The tree
// may be hostile, so links are packed as links and nothing outside the root is read.
package tree

import (
	"archive/tar"
	"bufio"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const (
	// MaxEntries is the most files, links and directories that one archive may hold.
	MaxEntries = 2_000_000
	// MaxPath is the most bytes in an entry's path: Linux's PATH_MAX, less the final NUL.
	MaxPath = 4095

	bufferSize = 64 << 10
)

// Summary describes what one call packed.
type Summary struct {
	// Digest is a hex SHA-256 over paths, types, execute bits, link targets and contents. It does
	// not depend on times, owners, hard links, or the name that the tree was packed under.
	Digest string
	// Bytes of content and Entries that were written. A further hard link to a file adds no bytes.
	Bytes, Entries int64
}

// Writer packs any number of trees into one tar stream. After an error the stream is unusable.
type Writer struct {
	out     *bufio.Writer
	tar     *tar.Writer
	buffer  []byte
	entries int64
	linked  map[inode]packedFile
	err     error
}

// NewWriter returns a Writer whose stream is complete once it is closed.
func NewWriter(w io.Writer) *Writer {
	out := bufio.NewWriterSize(w, bufferSize)
	return &Writer{
		out:    out,
		tar:    tar.NewWriter(out),
		buffer: make([]byte, 2*bufferSize),
		linked: map[inode]packedFile{},
	}
}

// Add packs the file, link or directory name, which may be ".", under the tar name as. If as is
// ".", a directory's contents go to the top of the archive, and a file or link keeps its base name.
//
// If name does not exist the error is fs.ErrNotExist, and the Writer can still be used.
func (w *Writer) Add(root *os.Root, name, as string) (Summary, error) {
	if w.err != nil {
		return Summary{}, w.err
	}
	name, as = path.Clean(filepath.ToSlash(name)), path.Clean(filepath.ToSlash(as))
	if path.IsAbs(as) || slices.Contains(strings.Split(as, "/"), "..") {
		return Summary{}, fmt.Errorf("cannot pack under the name %q: use a relative path without \"..\"", as)
	}
	info, err := lstatWithoutLinks(root, name)
	if err != nil {
		return Summary{}, err
	}
	if as == "." && !info.IsDir() {
		as = path.Base(name)
	}
	t := &walk{Writer: w, from: name, as: as, digest: sha256.New()}
	if w.err = t.add(root, name, ".", info); w.err != nil {
		return Summary{}, w.err
	}
	t.summary.Digest = hex.EncodeToString(t.digest.Sum(nil))
	return t.summary, nil
}

// AddDir packs an empty directory, into which later calls may add.
func (w *Writer) AddDir(as string) error {
	if w.err == nil {
		w.err = w.tar.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: as + "/", Mode: 0o755, Format: tar.FormatGNU})
	}
	return w.err
}

// Cut writes out what was added, and keeps later entries from linking to it, so that the stream can be cut here.
func (w *Writer) Cut() error {
	clear(w.linked)
	if w.err == nil {
		w.err = errors.Join(w.tar.Flush(), w.out.Flush())
	}
	return w.err
}

// Close ends the stream, but does not close the underlying writer. After a failed Add it writes
// no end marker, so that a reader cannot take the part for the whole.
func (w *Writer) Close() error {
	if w.err != nil {
		return w.err
	}
	if err := w.tar.Close(); err != nil {
		return err
	}
	return w.out.Flush()
}

// Pack writes the contents of dir as a whole tar stream.
func Pack(w io.Writer, dir string) (Summary, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return Summary{}, err
	}
	defer root.Close()
	writer := NewWriter(w)
	summary, err := writer.Add(root, ".", ".")
	if err != nil {
		return Summary{}, err
	}
	return summary, writer.Close()
}
