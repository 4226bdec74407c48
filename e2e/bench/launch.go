package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	image "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sync/errgroup"

	"github.com/bobbin-run/bobbin/internal/privatecontainerd"
)

const (
	imageName = "localhost/busybox:bench"
	atATime   = 6
)

// launchers run `true` in fresh containers: Bobbin with the host's programs, Bobbin with an image, and ctr with that image.
type launchers struct {
	*cluster
	archive, containerd string
}

func (b *bench) startLaunchers() (*launchers, error) {
	l := &launchers{archive: filepath.Join(b.dir, "busybox.tar")}
	layer, err := b.inputs.need(b.ctx, "layer.tar")
	if err != nil {
		return nil, err
	}
	daemon, err := privatecontainerd.New(b.peerDir())
	if err != nil {
		return nil, err
	}
	b.atEnd(daemon.Cleanup)
	if err := cmp.Or(writeImage(l.archive, layer), b.startDaemon(daemon.Command())); err != nil {
		return nil, err
	}
	starting, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	if err := daemon.WaitReady(starting); err != nil {
		return nil, err
	}
	l.containerd = daemon.Address()
	if l.cluster, err = b.startCluster(roomy...); err != nil {
		return nil, err
	}
	// The first container of each kind unpacks its root, and is not timed.
	return l, cmp.Or(l.ctr("images", "import", l.archive), l.ctrRun(), l.onHost()(), l.inImage()())
}

func writeImage(path, layerPath string) error {
	layer, err := tarball.LayerFromFile(layerPath)
	if err != nil {
		return err
	}
	base, err := mutate.ConfigFile(empty.Image, &image.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: image.RootFS{Type: "layers"}, Config: image.Config{Env: []string{"PATH=/bin"}},
	})
	if err != nil {
		return err
	}
	busybox, err := mutate.AppendLayers(base, layer)
	if err != nil {
		return err
	}
	return tarball.WriteToFile(path, name.MustParseReference(imageName), busybox)
}

func (l *launchers) onHost(flags ...string) func() error {
	return l.job(append(flags, "--", "true")...)
}

func (l *launchers) inImage(flags ...string) func() error {
	return l.onHost(append(flags, "--image=archive:"+l.archive)...)
}

// ctr is shielded from Ctrl-C, which would make it leave its container behind.
func (l *launchers) ctr(args ...string) error {
	if err := l.ctx.Err(); err != nil {
		return err
	}
	command := exec.Command("ctr", append([]string{"--address", l.containerd}, args...)...)
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return run(command)
}

func (l *launchers) ctrRun() error { return l.ctrRunWith(nil) }

func (l *launchers) ctrRunWith(flags []string) error {
	id := "bobbin-bench-" + rand.Text()
	isolated := []string{"run", "--rm", "--seccomp", fmt.Sprint("--memory-limit=", 1<<30), "--cgroup=/" + id}
	return l.ctr(slices.Concat(isolated, flags, []string{imageName, id, "true"})...)
}

func (b *bench) oneTask() error {
	l, err := b.startLaunchers()
	if err != nil {
		return err
	}
	// Runs this short are noisy, and cheap to repeat.
	times, err := inTurns(5*b.runs, l.awaitIdle, l.onHost(), l.inImage(), l.ctrRun)
	if err != nil {
		return err
	}
	b.report(
		speedup("P5: one short task, with the host's programs", times[0], times[2], "`ctr run`", 2),
		speedup("P5: one short task, in an image", times[1], times[2], "`ctr run`", 2),
	)
	return nil
}

func (b *bench) manyTasks() error {
	l, err := b.startLaunchers()
	if err != nil {
		return err
	}
	count := b.size.containers
	flags := []string{fmt.Sprint("--tasks=", count), fmt.Sprint("--parallel=", atATime)}
	untilRemoved := func(job func() error) func() error {
		return func() error { return cmp.Or(job(), l.awaitIdle()) }
	}
	times, err := inTurns(b.runs, l.awaitIdle, untilRemoved(l.onHost(flags...)), untilRemoved(l.inImage(flags...)), func() error {
		var group errgroup.Group
		group.SetLimit(atATime)
		for range count {
			group.Go(l.ctrRun)
		}
		return group.Wait()
	})
	if err != nil {
		return err
	}
	rate := func(d time.Duration) string { return fmt.Sprintf("%.1f/s", float64(count)/d.Seconds()) }
	for i, root := range []string{"with the host's programs", "in an image"} {
		r := speedup("P6: fresh containers, "+root, times[i], times[2], "", 3)
		r.ours, r.peer = rate(times[i]), "`ctr run`: "+rate(times[2])
		b.report(r)
	}
	return nil
}
