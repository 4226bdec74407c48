package containerd

import (
	"os"
	"path/filepath"
	"strings"
)

// primeCgroups takes a wait out of a launch on an idle host. The first move of a process between cgroups
// waits for an RCU grace period, 10 to 20 ms, and moves soon after it do not. So this process "moves"
// into the cgroup that it is in, while the container's files are being made.
func (r *Runtime) primeCgroups() {
	if !r.priming.TryLock() {
		return
	}
	defer r.priming.Unlock()
	// If any of this fails, the launch only waits as it would have.
	memberships, _ := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(fields) == 3 && (fields[1] == "pids" || r.host.cgroup2 && fields[1] == "") {
			if procs, err := os.OpenFile(filepath.Join(cgroupRoot, fields[1], fields[2], "cgroup.procs"), os.O_WRONLY, 0); err == nil {
				_, _ = procs.WriteString("0")
				procs.Close()
			}
		}
	}
}
