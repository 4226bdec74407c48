package containerd

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/bobbin-run/bobbin/api/v1"
)

func TestRoot(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.importBusybox()
	resource := writeFile(t, filepath.Join(t.TempDir(), "f"), "original", 0o644)
	spec := n.shell(`busybox --install -s /bin
		id -u; grep CapEff /proc/self/status
		touch /etc/new && chown 7:7 /etc/new && chroot / su -s /bin/sh nobody -c 'id -u'
		cp /bin/busybox out/setuid; chmod 4755 out/setuid
		for try in 'echo x > ro' 'chmod 666 ro' 'mount -o remount,rw ro' 'mknod null c 1 3' 'cat /proc/1/environ' \
			'echo x > /.bobbin/executor' 'touch /.bobbin/handover/status' 'for f in /proc/1/fd/*; do readlink $f && exit; done; false'
		do (eval "$try") >/dev/null 2>&1 && echo "allowed: $try"; done
		exit 3`)
	spec.Root, spec.Mounts = true, []Mount{{resource, "/task/ro", false}}
	spec.Image = "busybox"
	wantFailure(t, n.wait(n.start(spec)), v1.Failure_EXIT_CODE, 3, "")
	equal(t, "stdout", n.log(spec.ID, v1.Stream_STDOUT), "0\nCapEff:\t00000000a00405fb\n65534\n")
	info, err := os.Stat(n.path(spec.ID))
	must(t, err)
	equal(t, "the mode of the directory above the setuid file", info.Mode().Perm(), 0o700)
}

func TestRootCannotChangeTheHostsPrograms(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	spec := n.shell(`id -u; touch /usr/bobbin-test 2>&1; mount -o remount,rw /usr 2>/dev/null || echo no remount; ls /etc/shadow 2>/dev/null; true`)
	spec.Root = true
	id := n.start(spec)
	n.wait(id)
	equal(t, "stdout", n.log(id, v1.Stream_STDOUT), "0\ntouch: cannot touch '/usr/bobbin-test': Read-only file system\nno remount\n")
}

func TestSecrets(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	const secret = "correct horse\nbattery"
	spec := n.shell(`ls -A /.bobbin/secrets; echo ${#TOKEN} $(env | grep -c ^TOKEN=); ` + untilReleased)
	spec.Env, spec.Secrets = []string{"TOKEN=plain"}, []string{"TOKEN=" + secret}
	n.awaitOutput(n.start(spec))
	equal(t, "stdout", n.log(spec.ID, v1.Stream_STDOUT), fmt.Sprintln(len(secret), 1))
	must(t, filepath.WalkDir(n.dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && entry.Name() != "disk" {
			if content, _ := os.ReadFile(path); bytes.Contains(content, []byte("correct horse")) {
				t.Errorf("%s holds the secret", path)
			}
		}
		return err
	}))
}

func TestDevices(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	const zero0, zero1 = "{path: /dev/toy0, hostPath: /dev/zero}", "{path: /dev/toy1, hostPath: /dev/zero}"
	writeFile(t, dir+"/toy.yaml", `
cdiVersion: 0.6.0
kind: example.test/toy
containerEdits: {env: [TOY=yes]}
devices:
- {name: "1", containerEdits: {deviceNodes: [`+zero1+`]}}
- {name: TOY-aa, containerEdits: {deviceNodes: [`+zero0+`]}}
- {name: "0", containerEdits: {deviceNodes: [`+zero0+`]}}
- {name: all, containerEdits: {deviceNodes: [`+zero0+`, `+zero1+`]}}
`, 0o600)
	writeFile(t, dir+"/damaged.json", "{", 0o600)
	n := newNode(t, func(c *Config) { c.CDIDirs = []string{dir, dir + "/absent"} })
	names, err := n.Devices("example.test/toy")
	must(t, err)
	equal(t, "devices", strings.Join(names, " "), "example.test/toy=0 example.test/toy=1")
	if _, err := n.Devices("example.test/other"); err == nil || !strings.Contains(err.Error(), "damaged.json") {
		t.Errorf("a kind that may be in the damaged file: %v", err)
	}
	must(t, os.Remove(dir+"/damaged.json"))
	if none, err := n.Devices("example.test/other"); err != nil || len(none) > 0 {
		t.Errorf("an absent kind: %v, %v", none, err)
	}

	const script = "echo $TOY /dev/toy* $(head -c3 /dev/toy1 | wc -c)"
	equal(t, "without devices", n.output(n.shell(script)), "/dev/toy* 0")
	spec := n.shell(script)
	spec.Devices = names[1:]
	equal(t, "with one", n.output(spec), "yes /dev/toy1 3")
	spec.Devices = []string{"example.test/toy=2"}
	wantError(t, n.Create(t.Context(), spec), v1.Failure_NODE_FAULT, "toy=2")
}
