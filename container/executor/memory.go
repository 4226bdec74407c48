package executor

import (
	"os"
	"strings"
)

// KilledForMemory reports whether the kernel has killed a process of a cgroup, of version 1 or 2,
// for lack of memory. The cgroup file systems are mounted at root.
func KilledForMemory(root, cgroup string) bool {
	for _, path := range []string{root + cgroup + "/memory.events", root + "/memory" + cgroup + "/memory.oom_control"} {
		data, _ := os.ReadFile(path) // a host has one of the two
		for line := range strings.Lines(string(data)) {
			if count, ok := strings.CutPrefix(line, "oom_kill "); ok {
				return strings.TrimSpace(count) != "0"
			}
		}
	}
	return false
}

// preferChildrenForOOM makes the kernel kill the children that start before restore is called
// rather than the executor, which can then save their last words. The agent copes if it fails.
func preferChildrenForOOM() (restore func()) {
	file, err := os.OpenFile("/proc/self/oom_score_adj", os.O_RDWR, 0)
	if err != nil {
		return func() {}
	}
	var old [8]byte
	n, _ := file.Read(old[:])
	_, _ = file.WriteString("1000")
	return func() {
		_, _ = file.Write(old[:n])
		file.Close()
	}
}
