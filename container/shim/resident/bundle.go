//go:build cgo

package resident

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"

	"github.com/bobbin-run/bobbin/container/shim"
)

// bundle is the directory that containerd makes for a container.
type bundle string

func (b bundle) stateDir() string { return filepath.Join(string(b), shim.StateDir) }
func (b bundle) rootfs() string   { return filepath.Join(string(b), "rootfs") }

// prepare marks the bundle as needing release, and mounts the root.
func (b bundle) prepare(root []*types.Mount) error {
	if err := os.Mkdir(b.stateDir(), 0o711); err != nil {
		return err
	}
	var mounts []mount.Mount
	for _, m := range root {
		mounts = append(mounts, mount.Mount{Type: m.Type, Source: m.Source, Target: m.Target, Options: m.Options})
	}
	if err := mount.All(mounts, b.rootfs()); err != nil {
		return fmt.Errorf("mount the container's root: %w", err)
	}
	return nil
}

// release undoes prepare, and destroys the container if there is one. It can be repeated.
func (b bundle) release(container *libcontainer.Container) error {
	if container != nil {
		err := container.Destroy()
		// With the state gone, only a poststop hook has failed, which must not hold up the rest.
		if err != nil && !isGone(filepath.Join(b.stateDir(), container.ID())) {
			return err
		}
	}
	// Detaching takes the mounts below along, and cannot be held up by a process of the host.
	if err := mount.UnmountAll(b.rootfs(), unix.MNT_DETACH); err != nil {
		return err
	}
	return os.RemoveAll(b.stateDir())
}

// cleanAfterCrash kills and releases a container whose resident process is dead or out of reach.
func cleanAfterCrash(dir, id string) error {
	b := bundle(dir)
	deadline := time.Now().Add(4 * time.Second) // containerd allows five
	for {
		container, err := b.recover(id)
		if err == nil {
			_ = container.Signal(unix.SIGKILL) // Destroy refuses if it still runs
			err = b.release(container)
		}
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return errors.Join(err, b.release(nil))
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (b bundle) recover(id string) (*libcontainer.Container, error) {
	if container, err := libcontainer.Load(b.stateDir(), id); err == nil {
		return container, nil
	}
	// The crash came before the state was saved. The first process ends by itself then, but there may
	// be a cgroup, which a container of the same configuration takes along when it is destroyed.
	config, _, err := b.load(id, nil)
	if err != nil {
		return nil, err
	}
	if err := os.RemoveAll(filepath.Join(b.stateDir(), id)); err != nil {
		return nil, err
	}
	return libcontainer.Create(b.stateDir(), id, config)
}
