package shim

import (
	"errors"
	"hash/fnv"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// socketDir is not beside containerd's socket, whose path may leave no room for a longer one.
const socketDir = "/run/bobbin-shim"

// Socket names the socket for a namespace of a containerd, and for the file that is now at the path program.
func Socket(containerdAddress, namespace, program string) (string, error) {
	info, err := os.Stat(program)
	if err != nil {
		return "", err
	}
	build := strconv.FormatUint(info.Sys().(*syscall.Stat_t).Ino, 10) + " " +
		strconv.FormatInt(info.Size(), 10) + " " + strconv.FormatInt(info.ModTime().UnixNano(), 10)
	return socketPrefix(containerdAddress) + hash(namespace+" "+build) + ".sock", nil
}

func socketPrefix(address string) string {
	return socketDir + "/" + hash(filepath.Clean(address)) + "-"
}

func logPath(socket string) string { return strings.TrimSuffix(socket, ".sock") + ".log" }

func hash(text string) string {
	h := fnv.New64a()
	h.Write([]byte(text))
	return strconv.FormatUint(h.Sum64(), 16)
}

// Lock must be held to make, hand out or remove a socket.
func Lock() (unlock func(), err error) {
	if err := os.MkdirAll(socketDir, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(socketDir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(dir.Fd()), syscall.LOCK_EX); err != nil {
		dir.Close()
		return nil, os.NewSyscallError("flock", err)
	}
	return func() { dir.Close() }, nil
}

// Remove removes a socket, and its log if that is empty.
func Remove(socket string) {
	os.Remove(socket)
	if info, err := os.Stat(logPath(socket)); err == nil && info.Size() == 0 {
		os.Remove(logPath(socket))
	}
}

// dial spares the program package net. It does not wait for a listener that is behind.
func dial(socket string) (*os.File, error) {
	fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC|syscall.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if err := syscall.Connect(fd, &syscall.SockaddrUnix{Name: socket}); err != nil {
		syscall.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), socket), nil
}

func nobodyListens(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT)
}

func removeIfDead(socket string) (dead bool) {
	conn, err := dial(socket)
	if err == nil {
		conn.Close()
	} else if dead = nobodyListens(err); dead {
		Remove(socket)
	}
	return dead
}

// liveSockets returns the sockets of a containerd's resident processes, and removes those of dead ones.
func liveSockets(address string) (live []string, err error) {
	sockets, _ := filepath.Glob(socketPrefix(address) + "*.sock") // the pattern is valid
	if len(sockets) == 0 {
		return nil, nil
	}
	unlock, err := Lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	for _, socket := range sockets {
		if !removeIfDead(socket) {
			live = append(live, socket)
		}
	}
	return live, nil
}
