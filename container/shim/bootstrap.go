// Package shim finds, starts and stops the resident process that runs containers for containerd.
// There is one for each containerd address, namespace and build of bobbin-shimd, because the calls
// of containerd 1.6 do not name their namespace:
//
//	/run/bobbin-shim/ADDRESS-REST.sock   its task API; modified whenever a container is sent there
//	/run/bobbin-shim/ADDRESS-REST.log    its errors; kept after it ends unless it is empty
//
// All that is needed to clean up after a crash lies in the containers' bundles.
//
// containerd runs this package twice for each container: keep its imports few.
package shim

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"
)

// The words that bobbin-shim and bobbin-shimd exchange.
const (
	// Launch, with containerd's address, the namespace and the socket, starts a resident process.
	Launch = "launch"
	// Ready is what that prints once it listens.
	Ready = "ready"
	// Clean, with a bundle and an ID, removes a container without the resident process.
	Clean = "clean"
)

// StateDir exists in a bundle for as long as its container has anything to clean up.
const StateDir = "libcontainer"

// Answer carries out a call from containerd, and returns what to print.
func Answer(args []string) ([]byte, error) {
	option := func(name string) string {
		if i := slices.Index(args, name); i >= 0 && i+1 < len(args) {
			return args[i+1]
		}
		return ""
	}
	switch address := option("-address"); {
	case slices.Equal(args, []string{"-info"}):
		const nameField = 1
		return appendBytes(nil, nameField, []byte("bobbin-shim")), nil // a RuntimeInfo
	case address != "" && args[len(args)-1] == "start":
		return start(address, option("-namespace"))
	case address != "" && args[len(args)-1] == "delete":
		return clean(address, option("-bundle"), option("-id"))
	}
	return nil, errors.New("only containerd runs this program: give its absolute path as the runtime")
}

// start answers with a plain address, which containerd 1.6, 1.7 and 2.x all take to mean version 2
// of the task API over ttrpc. After a restart they read it from the bundle, the working directory.
func start(address, namespace string) ([]byte, error) {
	program, err := residentProgram()
	if err != nil {
		return nil, err
	}
	socket, err := Socket(address, namespace, program)
	if err != nil {
		return nil, errors.New(err.Error() + ": install bobbin-shimd beside bobbin-shim")
	}
	unlock, err := Lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	if removeIfDead(socket) {
		if err := launch(program, address, namespace, socket); err != nil {
			return nil, err
		}
	}
	// This keeps an idle process from exiting before containerd reaches it.
	if err := os.Chtimes(socket, time.Time{}, time.Now()); err != nil {
		return nil, err
	}
	reply := []byte("unix://" + socket)
	return reply, os.WriteFile("address", reply, 0o600)
}

func residentProgram() (string, error) {
	self, err := os.Executable()
	return filepath.Join(filepath.Dir(self), "bobbin-shimd"), err
}

func launch(program, address, namespace, socket string) error {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	defer null.Close()
	log, err := os.OpenFile(logPath(socket), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	reader, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	defer reader.Close()
	_, err = os.StartProcess(program, []string{program, Launch, address, namespace, socket}, &os.ProcAttr{
		Dir: "/", Files: []*os.File{null, writer, log}, Sys: &syscall.SysProcAttr{Setsid: true},
	})
	writer.Close()
	if err != nil {
		Remove(socket)
		return err
	}
	_ = reader.SetReadDeadline(time.Now().Add(time.Minute)) // pipes have deadlines
	if said, _ := io.ReadAll(reader); string(said) != Ready {
		why, _ := os.ReadFile(log.Name()) // without it, the first half still holds
		os.Remove(log.Name())
		return errors.New(program + " did not start: " + string(why))
	}
	return nil
}

// clean is called after every container, and has work only if the resident process did not do it.
func clean(address, bundle, id string) ([]byte, error) {
	if _, err := os.Stat(filepath.Join(bundle, StateDir)); err == nil {
		if err := cleanAfterCrash(address, bundle, id); err != nil {
			return nil, err
		}
	}
	const exitStatusField, exitedAtField, secondsField = 2, 3, 1
	reply := appendNumber(nil, exitStatusField, 128+uint64(syscall.SIGKILL)) // a DeleteResponse
	return appendBytes(reply, exitedAtField, appendNumber(nil, secondsField, uint64(time.Now().Unix()))), nil
}

func cleanAfterCrash(address, bundle, id string) error {
	program, err := residentProgram()
	if err != nil {
		return err
	}
	process, err := os.StartProcess(program, []string{program, Clean, bundle, id}, &os.ProcAttr{
		Files: []*os.File{os.Stdin, os.Stderr, os.Stderr},
	})
	if err != nil {
		return err
	}
	state, err := process.Wait()
	if err == nil && !state.Success() {
		err = errors.New("cannot clean up container " + id)
	}
	_, listErr := liveSockets(address)
	return errors.Join(err, listErr)
}

// appendNumber and appendBytes write protobuf fields. The library would double the time to start.
func appendNumber(message []byte, field byte, value uint64) []byte {
	return binary.AppendUvarint(append(message, field<<3), value)
}

func appendBytes(message []byte, field byte, value []byte) []byte {
	return append(binary.AppendUvarint(append(message, field<<3|2), uint64(len(value))), value...)
}
