package scratch

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

const blockSize = 4096

// template holds the blocks of an empty file system that are not zero, by offset.
type template map[int64][]byte

// templates saves each launch a run of mkfs, and the flush of the host's disk that it ends with.
var templates = struct {
	sync.Mutex
	bySize map[int64]template
}{bySize: map[int64]template{}}

func format(image string, size int64) error {
	blocks, err := templateFor(size)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(image, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = file.Truncate(size)
	for offset, block := range blocks {
		if err == nil {
			_, err = file.WriteAt(block, offset)
		}
	}
	return errors.Join(err, file.Close())
}

func templateFor(size int64) (template, error) {
	const mostKept = 16
	templates.Lock()
	defer templates.Unlock()
	if known, ok := templates.bySize[size]; ok {
		return known, nil
	}
	made, err := makeTemplate(size)
	if err != nil {
		return nil, err
	}
	if len(templates.bySize) == mostKept {
		clear(templates.bySize)
	}
	templates.bySize[size] = made
	return made, nil
}

func makeTemplate(size int64) (template, error) {
	fd, err := unix.MemfdCreate("scratch", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "scratch")
	defer file.Close()
	if err := file.Truncate(size); err != nil {
		return nil, err
	}
	mkfs := exec.Command("mkfs.ext4", "-qF", "-m0", "-b", strconv.Itoa(blockSize), "-i8192", "-I256",
		"-O", "none,extent,flex_bg,uninit_bg,sparse_super,sparse_super2,filetype,dir_index,dir_nlink,ext_attr,large_file,huge_file,extra_isize,64bit",
		"-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0", "/proc/self/fd/3")
	mkfs.ExtraFiles = []*os.File{file}
	if out, err := mkfs.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("limits on disk need mkfs.ext4, from e2fsprogs: %w %s", err, bytes.TrimSpace(out))
	}
	blocks, zeros := template{}, make([]byte, blockSize)
	for offset := int64(0); ; offset += blockSize {
		if offset, err = file.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return blocks, nil
		} else if err != nil {
			return nil, err
		}
		block := make([]byte, blockSize)
		if _, err := file.ReadAt(block, offset); err != nil {
			return nil, err
		}
		if !bytes.Equal(block, zeros) {
			blocks[offset] = block
		}
	}
}
