// Package atomicfile writes small files so that a crash leaves the old content or the new, whole.
package atomicfile

import (
	"bytes"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"
)

// Write replaces a file, and returns once that is durable. One that would not change needs no room on the disk.
func Write(path string, data []byte, mode os.FileMode) error {
	dir := filepath.Dir(path)
	if info, err := os.Lstat(path); err == nil && info.Mode() == mode {
		if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
			return SyncDir(dir)
		}
	}
	if err := renameio.WriteFile(path, data, mode, renameio.WithTempDir(dir), renameio.WithStaticPermissions(mode)); err != nil {
		return err
	}
	return SyncDir(dir)
}

// ReadOrCreate returns a private file's content, which create makes the first time.
func ReadOrCreate(path string, create func() ([]byte, error)) ([]byte, error) {
	data, err := os.ReadFile(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return data, err
	}
	if data, err = create(); err != nil {
		return nil, err
	}
	return data, Write(path, data, 0o600)
}

// SyncDir makes the names in a directory durable.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// SetAside moves a damaged file out of the way, and keeps it for inspection.
func SetAside(path string, damage error) error {
	kept := path + ".damaged-" + time.Now().UTC().Format("20060102T150405.000")
	if err := os.Rename(path, kept); err != nil {
		return err
	}
	slog.Error("damaged state was set aside", "kept", kept, "cause", damage)
	return SyncDir(filepath.Dir(path))
}
