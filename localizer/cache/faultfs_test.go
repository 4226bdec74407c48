package cache

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// faultFS passes a directory through FUSE, and lets a test step in at one operation.
type faultFS struct {
	fuse.RawFileSystem
	// countdown reaches zero at that operation.
	countdown atomic.Int64
	fault     atomic.Pointer[func() fuse.Status]
}

func mountFaultFS(t *testing.T) (f *faultFS, backing, mounted string) {
	backing, mounted = mount(t, "tmpfs", "tmpfs", 0, "size=64m"), t.TempDir()
	root, err := fs.NewLoopbackRoot(backing)
	check(t, err)
	// The kernel may keep attributes and names, as it does for a real disk.
	options := &fs.Options{AttrTimeout: new(time.Hour), EntryTimeout: new(time.Hour), NullPermissions: true}
	options.MountOptions = fuse.MountOptions{
		DirectMountStrict: true, AllowOther: true, DisableXAttrs: true, DisableReadDirPlus: true,
		// With passthrough, the kernel would read and write the backing files by itself.
		DisabledCapabilities: fuse.CAP_PASSTHROUGH,
	}
	f = &faultFS{RawFileSystem: fs.NewNodeFS(root, options)}
	server, err := fuse.NewServer(f, mounted, &options.MountOptions)
	if err != nil {
		t.Fatalf("these tests need FUSE (/dev/fuse): %v", err)
	}
	t.Cleanup(func() {
		if err := unix.Unmount(mounted, unix.MNT_FORCE|unix.MNT_DETACH); !errors.Is(err, unix.EINVAL) {
			check(t, err)
		}
	})
	go server.Serve()
	check(t, server.WaitMount())
	return f, backing, mounted
}

// arm calls fault before the nth operation from now, which fails unless fault returns OK.
func (f *faultFS) arm(n int, fault func() fuse.Status) {
	f.fault.Store(&fault)
	f.countdown.Store(int64(n))
}

// disarm reports whether the operation came.
func (f *faultFS) disarm() bool { return f.countdown.Swap(0) <= 0 }

func (f *faultFS) do(operation func() fuse.Status) fuse.Status {
	if f.countdown.Add(-1) == 0 {
		if status := (*f.fault.Load())(); !status.Ok() {
			return status
		}
	}
	return operation()
}

func (f *faultFS) Lookup(c <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Lookup(c, in, name, out) })
}

func (f *faultFS) GetAttr(c <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.GetAttr(c, in, out) })
}

func (f *faultFS) SetAttr(c <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.SetAttr(c, in, out) })
}

func (f *faultFS) Mkdir(c <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Mkdir(c, in, name, out) })
}

func (f *faultFS) Unlink(c <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Unlink(c, in, name) })
}

func (f *faultFS) Rmdir(c <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Rmdir(c, in, name) })
}

func (f *faultFS) Rename(c <-chan struct{}, in *fuse.RenameIn, from string, to string) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Rename(c, in, from, to) })
}

func (f *faultFS) Link(c <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Link(c, in, name, out) })
}

func (f *faultFS) Symlink(c <-chan struct{}, in *fuse.InHeader, target string, name string, out *fuse.EntryOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Symlink(c, in, target, name, out) })
}

func (f *faultFS) Create(c <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Create(c, in, name, out) })
}

func (f *faultFS) Open(c <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Open(c, in, out) })
}

func (f *faultFS) Flush(c <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Flush(c, in) })
}

func (f *faultFS) Fsync(c <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Fsync(c, in) })
}

func (f *faultFS) Fallocate(c <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.Fallocate(c, in) })
}

func (f *faultFS) OpenDir(c <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.OpenDir(c, in, out) })
}

func (f *faultFS) ReadDir(c <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return f.do(func() fuse.Status { return f.RawFileSystem.ReadDir(c, in, out) })
}

func (f *faultFS) Write(c <-chan struct{}, in *fuse.WriteIn, data []byte) (result uint32, status fuse.Status) {
	if status = f.do(func() fuse.Status { return fuse.OK }); !status.Ok() {
		return result, status
	}
	return f.RawFileSystem.Write(c, in, data)
}

func (f *faultFS) Read(c <-chan struct{}, in *fuse.ReadIn, buffer []byte) (result fuse.ReadResult, status fuse.Status) {
	if status = f.do(func() fuse.Status { return fuse.OK }); !status.Ok() {
		return result, status
	}
	return f.RawFileSystem.Read(c, in, buffer)
}

func (f *faultFS) Readlink(c <-chan struct{}, in *fuse.InHeader) (result []byte, status fuse.Status) {
	if status = f.do(func() fuse.Status { return fuse.OK }); !status.Ok() {
		return result, status
	}
	return f.RawFileSystem.Readlink(c, in)
}
