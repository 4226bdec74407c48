package shim

import (
	"errors"
	"os"
	"strconv"
	"syscall"
	"time"
)

// Stop ends the resident processes of a containerd, if there are any, and waits for that.
// One that still has containers is an error after five seconds, and exits when they are gone.
func Stop(containerdAddress string) error {
	sockets, err := liveSockets(containerdAddress)
	for _, socket := range sockets {
		err = errors.Join(err, stop(socket))
	}
	return err
}

func stop(socket string) error {
	conn, err := dial(socket)
	if nobodyListens(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer conn.Close()
	peer, err := syscall.GetsockoptUcred(int(conn.Fd()), syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	if err != nil {
		return err
	}
	if peer.Pid == 0 {
		return errors.New("bobbin-shimd runs in another process namespace: stop it there")
	}
	_ = syscall.Kill(int(peer.Pid), syscall.SIGTERM) // it may have exited by itself
	if err := conn.SetReadDeadline(time.Now().Add(5 * time.Second)); err != nil {
		return err
	}
	if _, err := conn.Read(make([]byte, 1)); errors.Is(err, os.ErrDeadlineExceeded) {
		return errors.New("bobbin-shimd (process " + strconv.Itoa(int(peer.Pid)) + ") still has containers, and exits when they are removed")
	}
	return nil
}
