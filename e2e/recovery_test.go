package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"github.com/rogpeppe/go-internal/testscript"
	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// tamper DAEMON garble PREFIX      kills a daemon, whose successor finds garbage in the records under a prefix
// tamper manager remove-user NAME  kills it, as if just after it had saved the removal of a user
var _ = define("tamper", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 3, "tamper DAEMON garble|remove-user KEY")
	cluster := worldOf(ts).cluster
	ts.Check(cluster.Signal(args[0], syscall.SIGSTOP))
	// The daemon still has its lock on the original.
	path := filepath.Join(cluster.Dir, args[0], "state.db")
	ts.Check(os.WriteFile(path+".copy", []byte(ts.ReadFile(path)), 0o600))
	db, err := bbolt.Open(path+".copy", 0o600, nil)
	ts.Check(err)
	ts.Check(db.Update(func(tx *bbolt.Tx) error {
		records := tx.Bucket([]byte("records"))
		if args[1] == "garble" {
			key, _ := records.Cursor().Seek([]byte(args[2]))
			need(ts, bytes.HasPrefix(key, []byte(args[2])), "tamper DAEMON garble PREFIX, of a record that exists")
			return records.Put(key, []byte("\xff\xff garbage"))
		}
		key, user := []byte("user/"+args[2]), &v1.UserRecord{}
		ts.Check(proto.Unmarshal(records.Get(key), user))
		user.Removed, user.TokenSha256 = true, nil
		value, err := proto.Marshal(user)
		ts.Check(err)
		return records.Put(key, value)
	}))
	ts.Check(db.Close())
	ts.Check(os.Rename(path+".copy", path))
	ts.Check(cluster.Restart(args[0], syscall.SIGKILL))
})

// reboot  does to node-1 and containerd what a power cut would: their processes, mounts and
// volatile state go, and the files that name a boot name an earlier one
var _ = define("reboot", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 0, "reboot")
	cluster := worldOf(ts).cluster
	ts.Check(cluster.Signal("node-1", syscall.SIGSTOP))
	ts.Check(cluster.Signal("containerd", syscall.SIGSTOP))
	state := filepath.Join(cluster.Dir, "containerd", "state")
	for _, bundle := range matches(ts, state, "io.containerd.runtime.v2.task/bobbin/*") {
		task := ts.ReadFile(filepath.Join(bundle, "init.pid"))
		shim := regexp.MustCompile(`PPid:\s+(\d+)`).FindStringSubmatch(ts.ReadFile("/proc/" + task + "/status"))[1]
		for _, process := range []string{shim, task} {
			pid, err := strconv.Atoi(process)
			ts.Check(err)
			need(ts, pid > 1, "reboot, while each container has its shim")
			ts.Check(syscall.Kill(pid, syscall.SIGKILL))
		}
		ts.Check(os.RemoveAll("/run/containerd/runc/bobbin/" + filepath.Base(bundle)))
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(cluster.Dir))
	ts.Check(err)
	for _, mount := range slices.Backward(mounts) {
		ts.Check(unix.Unmount(mount.Mountpoint, unix.MNT_DETACH))
	}
	ts.Check(os.RemoveAll(state))
	boot, node := strings.TrimSpace(ts.ReadFile("/proc/sys/kernel/random/boot_id")), filepath.Join(cluster.Dir, "node-1")
	for _, path := range append(matches(ts, node, "containers/*/record.json"), matches(ts, node, "cache/usercache/*/filecache/*/meta.json")...) {
		ts.Check(os.WriteFile(path, []byte(strings.ReplaceAll(ts.ReadFile(path), boot, "an earlier boot")), 0o600))
	}
	ts.Check(cluster.Restart("containerd", syscall.SIGKILL))
	ts.Check(cluster.Restart("node-1", syscall.SIGKILL))
})

func matches(ts *testscript.TestScript, dir, pattern string) []string {
	paths, _ := filepath.Glob(filepath.Join(dir, pattern)) // a bad pattern matches nothing
	if len(paths) == 0 {
		ts.Fatalf("%s has no %s", dir, pattern)
	}
	return paths
}

// attempts JOB  prints the states of the attempts of a job's tasks, a line for each task
var _ = define("attempts", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 1, "attempts JOB")
	script := fmt.Sprintf(`bobbin status %s -o json | jq -r '.tasks[] | [.attempts[].state] | join(" ")'`, args[0])
	wantCode(ts, run(ts, []string{"sh", "-c", script}), "0")
})
