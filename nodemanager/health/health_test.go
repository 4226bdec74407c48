package health

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestScript(t *testing.T) {
	for script, want := range map[string]string{
		"echo all is well; echo no ERROR here":              "",
		"sleep 5 & echo left a child":                       "",
		"echo fine; printf 'ERROR: fan 2\\r\\nERROR 3\\n'":  "the health script says: ERROR: fan 2",
		"printf 'ERROR on stderr' >&2; exit 1":              "the health script says: ERROR on stderr",
		"head -c 4096 /dev/zero | tr '\\0' x; echo ERROR x": "",
		"exit 3":             "the health script failed: exit status 3",
		"yes | cat; exit 0;": "the health script did not end within 2s",
	} {
		path := filepath.Join(t.TempDir(), "check")
		if err := os.WriteFile(path, []byte("#!/bin/sh\n"+script), 0o755); err != nil {
			t.Fatal(err)
		}
		timeout := time.Minute
		if strings.Contains(want, "did not end") {
			timeout = 2 * time.Second
		}
		if got := Script(t.Context(), path, timeout); got != want {
			t.Errorf("%s: got %q, want %q", script, got, want)
		}
	}
	if got := Script(t.Context(), "/no/such/script", time.Minute); !strings.Contains(got, "no such file") {
		t.Errorf("a missing script gave %q", got)
	}
}

func TestDisk(t *testing.T) {
	dir := t.TempDir()
	if got := Disk(dir); got != "" {
		t.Fatalf("a good disk gave %q", got)
	}
	for flags, want := range map[uintptr]string{0: "less than 64 MiB free", syscall.MS_RDONLY: "read-only file system"} {
		if err := syscall.Mount("tmpfs", dir, "tmpfs", flags, "size=1m"); err != nil {
			t.Fatalf("this test needs root: %v", err)
		}
		got := Disk(dir)
		if err := syscall.Unmount(dir, 0); err != nil {
			t.Fatal(err)
		}
		if !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
