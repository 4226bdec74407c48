package network

import (
	"os"
	"path/filepath"
	"testing"
)

func TestResolvConf(t *testing.T) {
	const stub, behind = "nameserver 127.0.0.53\noptions trust-ad\n", "# comment\nnameserver ::1\nnameserver 192.0.2.53\nsearch a.test\n"
	defer func(files []string) { resolverFiles = files }(resolverFiles)
	for _, c := range []struct {
		name, host, systemd string
		given               []string
		want                string
	}{
		{"the host's", "nameserver 192.0.2.1\nnameserver 192.0.2.2", behind, nil, "nameserver 192.0.2.1\nnameserver 192.0.2.2\n"},
		{"behind systemd's stub", stub, behind, nil, "nameserver 192.0.2.53\nsearch a.test\n"},
		{"only loopback", stub, "", nil, ""},
		{"given", stub, behind, []string{"192.0.2.9"}, "nameserver 192.0.2.9\n"},
		{"given badly", stub, behind, []string{"192.0.2.9 }"}, ""},
	} {
		resolverFiles = nil
		for _, text := range []string{c.host, c.systemd} {
			path := filepath.Join(t.TempDir(), "resolv.conf")
			if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
			resolverFiles = append(resolverFiles, path)
		}
		got, err := Bridge{DNS: c.given}.ResolvConf()
		if (err != nil) != (c.want == "") || err == nil && string(got) != c.want {
			t.Errorf("%s: got %q, %v; want %q", c.name, got, err, c.want)
		}
	}
}
