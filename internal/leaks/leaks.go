// Package leaks finds what a cluster left behind on this host, and overlooks what belongs to other
// clusters. It changes and stores nothing.
package leaks

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/moby/sys/mountinfo"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// Find describes the containers and tasks of the containerd at the address, if it answers; its shims;
// the mounts and loop devices under dir; and the cgroups below cgroupParents, with their processes.
// A shim exits a moment after its container is removed, as does a loop device, so Find gives
// them two seconds.
func Find(dir string, containerdAddress string, cgroupParents ...string) ([]string, error) {
	found, err := inContainerd(containerdAddress)
	if err != nil {
		return nil, err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	if resolved, err := filepath.EvalSymlinks(dir); err == nil {
		dir = resolved
	}
	mounts, err := mountsUnder(dir)
	if err != nil {
		return nil, err
	}
	left := slices.Concat(processes(containerdAddress, cgroupParents), loopDevices(dir))
	for deadline := time.Now().Add(2 * time.Second); len(found) == 0 && len(left) > 0 && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
		left = slices.Concat(processes(containerdAddress, cgroupParents), loopDevices(dir))
	}
	return slices.Concat(found, mounts, left, cgroups(cgroupParents)), nil
}

func inContainerd(address string) (found []string, err error) {
	if address == "" {
		return nil, nil
	}
	// containerd's own dialer would wait for a missing socket to appear.
	c, err := client.New(address, client.WithDialOpts([]grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}))
	if err != nil {
		return nil, err
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	names, err := c.NamespaceService().List(ctx)
	if err != nil {
		return nil, nil // it has stopped
	}
	for _, name := range names {
		ctx := namespaces.WithNamespace(ctx, name)
		containers, err := c.ContainerService().List(ctx)
		if err != nil {
			return nil, err
		}
		for _, container := range containers {
			found = append(found, fmt.Sprintf("container %s in namespace %s", container.ID, name))
		}
		running, err := c.TaskService().List(ctx, &tasks.ListTasksRequest{})
		if err != nil {
			return nil, err
		}
		for _, task := range running.GetTasks() {
			found = append(found, fmt.Sprintf("task %s (%s) in namespace %s", task.GetID(), task.GetStatus(), name))
		}
	}
	return found, nil
}

func mountsUnder(dir string) (found []string, err error) {
	mounts, err := mountinfo.GetMounts(nil)
	for _, m := range mounts {
		// An overlay can be mounted elsewhere, and still hold directories under dir.
		if strings.HasPrefix(m.Mountpoint, dir+"/") || strings.Contains(m.VFSOptions, "dir="+dir+"/") {
			found = append(found, fmt.Sprintf("mount %s (%s)", m.Mountpoint, m.FSType))
		}
	}
	return found, err
}

func loopDevices(dir string) (found []string) {
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file") // the pattern is valid
	for _, file := range files {
		// A device that has been freed reads as empty.
		if backing, _ := os.ReadFile(file); strings.HasPrefix(string(backing), dir+"/") {
			found = append(found, "loop device on "+strings.TrimSpace(string(backing)))
		}
	}
	return found
}

func processes(address string, cgroupParents []string) (found []string) {
	// The resident shim waits for more containers for as long as containerd has a socket.
	_, err := os.Stat(address)
	serving := err == nil
	dirs, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, dir := range dirs {
		// A process that has ended reads as empty.
		cmdline, _ := os.ReadFile(dir + "/cmdline")
		membership, _ := os.ReadFile(dir + "/cgroup")
		args := strings.Split(strings.TrimRight(string(cmdline), "\x00"), "\x00")
		inParent := func(parent string) bool {
			return strings.Contains(string(membership), ":"+filepath.Join("/", parent)+"/")
		}
		switch {
		case len(cmdline) == 0:
		case serving && filepath.Base(args[0]) == "bobbin-shimd" && slices.Contains(args, address):
		case address != "" && strings.Contains(filepath.Base(args[0]), "shim") && slices.Contains(args, address):
			found = append(found, fmt.Sprintf("shim process %s: %s", filepath.Base(dir), strings.Join(args, " ")))
		case slices.ContainsFunc(cgroupParents, inParent):
			found = append(found, fmt.Sprintf("container process %s: %s", filepath.Base(dir), strings.Join(args, " ")))
		}
	}
	return found
}

func cgroups(parents []string) (found []string) {
	for _, parent := range parents {
		// Version 2 has one tree, and version 1 has one for each controller.
		for _, root := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/*"} {
			files, _ := filepath.Glob(filepath.Join(root, parent, "*", "cgroup.procs"))
			for _, file := range files {
				found = append(found, "cgroup "+filepath.Dir(file))
			}
		}
	}
	return found
}
