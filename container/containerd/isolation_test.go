package containerd

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

func TestWhatATaskSees(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	for _, c := range []struct{ name, script, want string }{
		{"user", `id -u; id -G; id -un; id -gn`, "61234 61234 alice alice"},
		{"home", `pwd; echo $HOME; ls -A; touch a out/b progress; umask`, "/task /task out 0022"},
		{"capabilities", `grep -h ^Cap /proc/self/status /proc/1/status | cut -f2 | sort -u`, "0000000000000000"},
		{"no new privileges, seccomp", `grep -E '^(NoNewPrivs|Seccomp):' /proc/self/status; unshare -U true || echo refused`, "NoNewPrivs: 1 Seccomp: 2 refused"},
		{"system is read-only", `grep -E ' /(usr|etc/ssl/certs|sys) ' /proc/mounts | cut -d' ' -f4 | cut -c-3 | sort -u; touch /x /etc/x || echo refused`, "ro, refused"},
		{"no secrets", `ls -d /etc/shadow /etc/ssl/private /etc/ssh /root /home /var/lib 2>/dev/null; env | grep -c GOMAXPROCS; true`, "0"},
		{"alternatives", `awk 'BEGIN { print 6 * 7 }'`, "42"},
		{"tmp is on disk", `touch /tmp/a /var/tmp/b; test $(stat -fc %t /tmp) = $(stat -fc %t /task) && ls /tmp`, "a b"},
		{"shm", `df --output=size -m /dev/shm | tail -1`, "128"},
		{"open files", `ulimit -n`, fmt.Sprint(min(n.host.openFiles, 65536))},
		{"descriptors", `ls /proc/self/fd; readlink /proc/self/fd/0`, "0 1 2 3 /dev/null"},
		{"limits", `cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null; true`, "134217728"},
		{"only loopback", `ls /sys/class/net | grep -v '^lo$' | xargs -rI{} grep -x up /sys/class/net/{}/operstate; cat /sys/class/net/lo/flags`, "0x9"},
		{"own name resolves", `python3 -c "import socket as s; l = s.create_server((s.gethostname(), 0)); print(s.create_connection(l.getsockname()).getpeername()[0])"`, "127.0.0.1"},
		{"orphans are reaped", `p=$(sh -c 'true & echo $!'); while [ -e /proc/$p ]; do sleep 0.01; done; echo gone`, "gone"},
	} {
		equal(t, c.name, strings.Join(strings.Fields(n.output(n.shell(c.script))), " "), c.want)
	}
	for inside := range strings.Lines(n.output(n.shell(`cd /proc/self/ns; readlink pid mnt ipc uts net`))) {
		kind, _, _ := strings.Cut(inside, ":")
		if outside, err := os.Readlink("/proc/self/ns/" + kind); err != nil || outside == strings.TrimSpace(inside) {
			t.Errorf("the %s namespace is the host's (%v)", kind, err)
		}
	}
}

func TestCommandEnvironmentAndWorkdir(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	spec := n.spec("sh", "-c", `printf '%s|' "$@" "$A" "$HOME" "$PWD"; hostname | wc -c`, "sh", "", "a b", "\xff")
	spec.ID = "attempt_202701021530_0001_" + strings.Repeat("long-_", 10) + "_000000_0"
	spec.Env, spec.Workdir = []string{"A=1", "A=x=y\nz", "HOME=/tmp", "GODEBUG=inittrace=1"}, "new/dir"
	equal(t, "output", n.output(spec), "|a b|\xff|x=y\nz|/tmp|/task/new/dir|64")

	for _, bad := range []Spec{n.spec(), n.spec("a\x00b"), {ID: "../x", Command: []string{"true"}}} {
		if n.Create(t.Context(), bad) == nil {
			t.Errorf("created %+v", bad)
		}
	}
}

func TestResources(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	dir := filepath.Join(t.TempDir(), "a,b:c")
	must(t, os.MkdirAll(dir+"/sub", 0o777))
	must(t, os.Chmod(dir, 0o777))
	must(t, os.Chmod(dir+"/sub", 0o777))
	file := writeFile(t, dir+"/sub/f", "original\n", 0o666)

	spec := n.shell(`set -e
		for f in ro/sub/f data/ro.txt /run/bobbin/sub/f; do (echo x > $f) 2>&1 | grep -c Read-only; done
		echo changed >> rw/sub/f; mv rw/sub rw/moved; touch rw/new data/new; echo copy >> data/rw.txt
		cat rw/moved/f data/rw.txt ro/sub/f`)
	spec.Mounts = []Mount{
		{dir, "/task/ro", false}, {file, "/task/data/ro.txt", false}, {dir, "/run/bobbin", false},
		{dir, "/task/rw", true}, {file, "/task/data/rw.txt", true},
	}
	equal(t, "output", n.output(spec), "1\n1\n1\noriginal\nchanged\noriginal\ncopy\noriginal")
	content, err := os.ReadFile(file)
	must(t, err)
	equal(t, "the source", string(content), "original\n")
}

func TestHostNetwork(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	script := fmt.Sprintf(`bash -c ': > /dev/tcp/localhost/%d' && cat /etc/resolv.conf`, listener.Addr().(*net.TCPAddr).Port)
	wantFailure(t, n.wait(n.start(n.shell(script))), v1.Failure_EXIT_CODE, 1, "")

	spec := n.shell(script)
	spec.Network = v1.StageSpec_HOST
	resolver, _ := os.ReadFile("/etc/resolv.conf")
	equal(t, "resolver", n.output(spec), strings.TrimSpace(string(resolver)))
}

func TestStatusAndLogsAreOutOfReach(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	for _, uid := range []uint32{testUID, 0} {
		spec := n.shell(`ls -A /.bobbin/handover
			for f in /proc/1/fd/* /proc/1/mem; do cat $f 2>&1 >/dev/null | grep -q -e denied -e 'No such' || echo reached $f; done
			cd /.bobbin/handover; printf '1\0exited\0000\0false\0\0end\n' > status; ln -s /etc/passwd stdout
			for s in KILL STOP ABRT SEGV BUS FPE ILL SYS TRAP; do kill -$s 1; done; echo done; exit 3`)
		spec.UID, spec.GID = uid, uid
		wantFailure(t, n.wait(n.start(spec)), v1.Failure_EXIT_CODE, 3, "")
		equal(t, "stdout", n.log(spec.ID, v1.Stream_STDOUT), "done\n")
	}
}

func TestTaskThatUsesUpItsProcesses(t *testing.T) {
	t.Parallel()
	n := newNode(t, func(c *Config) { c.PidsLimit = 20 })
	id := n.start(n.spec("python3", "-uc", `
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
for forks in range(1000):
    try:
        if os.fork() == 0:
            time.sleep(1000)
    except BlockingIOError:
        break
os.write(1, b"limited" if 19 <= forks < 32 else b"%d forks" % forks)
time.sleep(1000)`))
	n.awaitOutput(id)
	must(t, n.Kill(t.Context(), id, longGrace))
	wantFailure(t, n.wait(id), v1.Failure_EXIT_CODE, 7, "")
	equal(t, "stdout", n.log(id, v1.Stream_STDOUT), "limited")
}
