// Package unpack turns a stream into a file or a directory.
package unpack

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"path/filepath"

	"github.com/bobbin-run/bobbin/api/tree"
)

// Archive unpacks a tar, plain or under gzip, into the new directory dst.
func Archive(ctx context.Context, r io.Reader, dst string, o Options) (Summary, error) {
	in := bufio.NewReader(r)
	if magic, _ := in.Peek(2); string(magic) != "\x1f\x8b" {
		return Tar(ctx, in, dst, o)
	}
	z, err := gzip.NewReader(in)
	if err != nil {
		return Summary{}, err
	}
	return Tar(ctx, z, dst, o)
}

// Tar unpacks a plain tar into dst.
func Tar(ctx context.Context, r io.Reader, dst string, _ Options) (s Summary, err error) {
	if err := os.MkdirAll(dst, 0o755); err != nil {
		return s, err
	}
	root, err := os.OpenRoot(dst)
	if err != nil {
		return s, err
	}
	defer root.Close()
	for in := tar.NewReader(r); ; {
		h, err := in.Next()
		if errors.Is(err, io.EOF) {
			s.Checksum, err = Checksum(ctx, dst)
			return s, err
		} else if err != nil {
			return s, err
		}
		name := path.Clean(h.Name)
		if err = root.MkdirAll(path.Dir(name), 0o755); err != nil {
			return s, err
		}
		switch h.Typeflag {
		case tar.TypeDir:
			err = root.MkdirAll(name, 0o755)
		case tar.TypeSymlink:
			err = root.Symlink(h.Linkname, name)
		case tar.TypeLink:
			err = root.Link(h.Linkname, name)
		case tar.TypeReg:
			var data []byte
			if data, err = io.ReadAll(in); err == nil {
				err = root.WriteFile(name, data, os.FileMode(h.Mode&0o777|0o444))
			}
			s.Files, s.Bytes = s.Files+1, s.Bytes+h.Size
		}
		if err != nil {
			return s, err
		}
	}
}

// File writes r to the new file dst.
func File(ctx context.Context, r io.Reader, dst string, o Options) (s Summary, err error) {
	mode := os.FileMode(0o444)
	if o.Executable {
		mode = 0o555
	}
	f, err := os.OpenFile(dst, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return s, err
	}
	defer f.Close()
	s.Files = 1
	if s.Bytes, err = io.Copy(f, r); err == nil {
		s.Checksum, err = Checksum(ctx, dst)
	}
	return s, err
}

// Checksum recomputes Summary.Checksum from the disk.
func Checksum(_ context.Context, name string) (string, error) {
	root, err := os.OpenRoot(filepath.Dir(name))
	if err != nil {
		return "", err
	}
	defer root.Close()
	s, err := tree.NewWriter(io.Discard).Add(root, filepath.Base(name), "x")
	return s.Digest, err
}
