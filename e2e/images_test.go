package e2e

import (
	"archive/tar"
	"bytes"
	"io"
	"log"
	"os"
	"runtime"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	ggcr "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/rogpeppe/go-internal/testscript"
)

// registry PASSWORD  serves an empty registry at the host $REGISTRY, to any user with that password
var _ = define("registry", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 1, "registry PASSWORD")
	url := serve(ts, demandPassword(args[0], registry.New(registry.Logger(log.New(io.Discard, "", 0)))))
	ts.Setenv("REGISTRY", strings.TrimPrefix(url, "http://"))
	ts.Setenv("REGISTRY_PASSWORD", args[0])
})

// image push REFERENCE EDITION  puts a busybox image in the registry, with the text EDITION in /edition
// image save FILE EDITION       writes one as `docker save` does
var _ = define("image", func(ts *testscript.TestScript, negated bool, args []string) {
	need(ts, !negated && len(args) == 3 && (args[0] == "push" || args[0] == "save"), "image push|save TARGET EDITION")
	image := busyboxImage(ts, args[2])
	if args[0] == "save" {
		ts.Check(tarball.WriteToFile(ts.MkAbs(args[1]), name.MustParseReference("busybox:saved"), image))
		return
	}
	reference, err := name.ParseReference(args[1])
	ts.Check(err)
	ts.Check(remote.Write(reference, image, remote.WithAuth(&authn.Basic{Username: "test", Password: ts.Getenv("REGISTRY_PASSWORD")})))
})

func busyboxImage(ts *testscript.TestScript, edition string) ggcr.Image {
	busybox, err := os.ReadFile("/bin/busybox")
	if err != nil {
		ts.Fatalf("install busybox-static: %v", err)
	}
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	add := func(header tar.Header, content []byte) {
		header.Mode, header.Size = 0o755, int64(len(content))
		ts.Check(archive.WriteHeader(&header))
		_, err := archive.Write(content)
		ts.Check(err)
	}
	add(tar.Header{Name: "edition"}, []byte(edition+"\n"))
	add(tar.Header{Name: "bin", Typeflag: tar.TypeDir}, nil)
	add(tar.Header{Name: "bin/busybox"}, busybox)
	for _, program := range []string{"sh", "cat", "echo", "sleep", "true"} {
		add(tar.Header{Name: "bin/" + program, Typeflag: tar.TypeSymlink, Linkname: "busybox"}, nil)
	}
	ts.Check(archive.Close())
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(packed.Bytes())), nil
	}, tarball.WithCompressedCaching)
	ts.Check(err)
	image, err := mutate.ConfigFile(empty.Image, &ggcr.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: ggcr.RootFS{Type: "layers"},
		Config: ggcr.Config{Env: []string{"PATH=/bin", "GREETING=from the image"}, Entrypoint: []string{"false"}},
	})
	ts.Check(err)
	image, err = mutate.AppendLayers(image, layer)
	ts.Check(err)
	return image
}
