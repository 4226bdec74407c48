package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	"github.com/bobbin-run/bobbin/api/units"
)

// race is one cold localization, by Bobbin and by the plain tools.
type race struct {
	work, input string
	// resources are flags of `bobbin run`.
	resources []string
	// script gets the urls as its arguments, and runs in an empty directory.
	peer, script string
	urls         []string
	goal         float64
	// light marks a race that needs too little memory to be worth touching it first.
	light bool
}

func (b *bench) race(r race) error {
	if err := b.inputs.read(b.ctx, r.input); err != nil {
		return err
	}
	c, err := b.startCluster()
	if err != nil {
		return err
	}
	touched := b.size.touched
	if r.light {
		touched = os.Getpagesize()
	}
	times, err := inTurns(b.runs, b.coldStart(c, touched), c.job(append(r.resources, "--", "true")...),
		func() error { return shell(b.ctx, b.peerDir(), r.script, r.urls...) })
	if err == nil {
		b.report(speedup(r.work, times[0], times[1], r.peer, r.goal))
	}
	return err
}

func (b *bench) peerDir() string { return filepath.Join(b.dir, "peer") }

// coldStart removes what either side fetched, so that both start from the same disk and memory.
func (b *bench) coldStart(c *cluster, touched int) func() error {
	return func() error {
		if err := cmp.Or(c.evict(), os.RemoveAll(b.peerDir()), os.Mkdir(b.peerDir(), 0o755)); err != nil {
			return err
		}
		return touchMemory(touched)
	}
}

// curl ignores the user's settings and proxies.
const curl = `curl -q --noproxy '*' -fsS `

func (b *bench) tarRace(work, input, flag string, goal float64) race {
	url := b.origin.fast + input
	return race{
		work: work, input: input, resources: []string{"--archive", url}, goal: goal,
		peer: "`curl \\| tar -x " + flag + "`", script: curl + `"$1" | tar -x ` + flag, urls: []string{url},
	}
}

func (b *bench) gzip() error {
	return b.race(b.tarRace("P3: one cold tar.gz", "env.tar.gz", "-z", 2))
}

func (b *bench) zstd() error {
	return b.race(b.tarRace("P3: one cold tar.zst", "env.tar.zst", "--zstd", 1.5))
}

func (b *bench) xz() error { return b.race(b.tarRace("one cold tar.xz", "env.tar.xz", "-J", 0)) }

func (b *bench) tinyFiles() error {
	return b.race(b.tarRace(fmt.Sprintf("a tar.gz of %d tiny files", b.size.tinyFiles), "tiny.tar.gz", "-z", 0))
}

func (b *bench) zip() error {
	url := b.origin.fast + "env.zip"
	return b.race(race{
		work: "one cold zip", input: "env.zip", resources: []string{"--archive", url},
		peer: "`curl`, `unzip`", script: curl + `-O "$1"; unzip -q env.zip`, urls: []string{url},
	})
}

func (b *bench) largeFile() error { return b.verified(b.origin.fast, "", 2) }

func (b *bench) largeFileLimited() error {
	return b.verified(b.origin.limited, fmt.Sprintf(", at %d MB/s a connection", connectionLimit/1_000_000), 4)
}

func (b *bench) verified(base, condition string, goal float64) error {
	path, err := b.inputs.need(b.ctx, "large.sha256")
	if err != nil {
		return err
	}
	digest, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	url := base + "large"
	return b.race(race{
		work:  fmt.Sprintf("P4: one cold file of %s, verified%s", units.FormatBytes(int64(b.size.largeFile)), condition),
		input: "large", resources: []string{"--file", fmt.Sprintf("%s#large,sha256=%s", url, digest)}, goal: goal,
		peer: "`curl`, `openssl sha256`", script: curl + `-O "$1"; openssl sha256 large`, urls: []string{url},
	})
}

func (b *bench) manyResources() error {
	r := b.smallFiles(b.origin.fast, b.size.resources, "")
	if err := b.inputs.read(b.ctx, r.input); err != nil {
		return err
	}
	l, err := b.startLaunchers()
	if err != nil {
		return err
	}
	// The peer's containerd has the usual directory.
	dir := filepath.Join(b.dir, "files")
	var mounts []string
	for i := range r.urls {
		mounts = append(mounts, fmt.Sprintf("--mount=type=bind,src=%s/%d,dst=/task/%[2]d,options=bind:ro", dir, i))
	}
	download := func() error { return shell(b.ctx, dir, r.script, r.urls...) }
	reset := func() error { return cmp.Or(l.evict(), os.RemoveAll(dir), os.Mkdir(dir, 0o755)) }
	times, err := inTurns(3*b.runs, reset, l.onHost(r.resources...), download, func() error { return cmp.Or(download(), l.ctrRunWith(mounts)) })
	if err == nil {
		b.report(speedup(r.work, times[0], times[1], r.peer, 0), speedup(r.work, times[0], times[2], "the same, then `ctr run` with them mounted", 0))
	}
	return err
}

func (b *bench) distantOrigin() error {
	return b.race(b.smallFiles(b.origin.distant, b.size.resources/10, fmt.Sprintf(", each answered after %s", seconds(latency))))
}

func (b *bench) smallFiles(base string, count int, condition string) race {
	r := race{
		work: fmt.Sprintf("%d small resources on one task%s", count, condition), input: "small", light: true,
		peer: "one `curl` for all", script: curl + `--remote-name-all "$@"`,
	}
	for i := range count {
		url := fmt.Sprint(base, "small/", i)
		r.urls, r.resources = append(r.urls, url), append(r.resources, "--file", url)
	}
	return r
}
