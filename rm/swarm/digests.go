package swarm

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

const (
	// digestGrace lets the reader of the origin report its new entry.
	digestGrace = time.Minute
	// maxDigests holds when a source has ever new versions of the same bytes.
	maxDigests = 20_000
)

// finding is what the latest reader of the origin found. Nodes hold what their peers send to that,
// so no node that only passes bytes on has a say in what a source holds.
type finding struct {
	digest string
	// heldAs is the key under which nodes report those bytes.
	heldAs string
	wanted time.Time
}

// forgetDigests drops those that lead to no node. One that is forgotten costs one more download from the origin.
func (c *Core) forgetDigests() {
	if c.now.Sub(c.forgot) < digestGrace {
		return
	}
	c.forgot = c.now
	maps.DeleteFunc(c.digests, func(key string, f *finding) bool {
		if c.groups[key] != nil {
			f.wanted = c.now
		}
		return c.now.Sub(f.wanted) > digestGrace && len(c.cluster.Holders(f.heldAs)) == 0
	})
	if len(c.digests) > maxDigests {
		maps.DeleteFunc(c.digests, func(key string, _ *finding) bool { return c.groups[key] == nil })
	}
}

func (c *Core) found(key string) string {
	if f := c.digests[key]; f != nil {
		return f.digest
	}
	return ""
}

// witness takes the word of a node that has read a whole source from its origin.
func (c *Core) witness(key string, scope source.Scope, digest string) {
	c.digests[key] = &finding{digest, source.SwarmKey(scope, digest, ""), c.now}
	c.whole = slices.DeleteFunc(c.whole, func(d *download) bool { return d.group.key == key && c.confirm(d) })
}

// digestOf returns what a download's bytes must have, or "" while nobody knows.
func (c *Core) digestOf(d *download) string {
	var pinned string
	// A download that has seen a version will store its bytes as that version, which may not be the job's.
	if d.want.Version == "" {
		pinned = d.job.Pinned
	}
	return cmp.Or(d.want.Digest, pinned, c.found(d.group.key))
}

// finishedKey finds the nodes that have all of a download's bytes.
func (c *Core) finishedKey(d *download) string {
	if digest := c.digestOf(d); digest != "" {
		return source.SwarmKey(source.WantScope(d.want, d.job.User), digest, "")
	}
	return ""
}

// confirm answers a download that has all its bytes, if their digest is known.
func (c *Core) confirm(d *download) (answered bool) {
	digest := c.digestOf(d)
	if digest != "" {
		c.attach(d, "", d.want.Serving == v1.SwarmWant_YES)
		c.send(d, &v1.SwarmPlan{Digest: digest})
	}
	return digest != ""
}

// expireWhole has downloads start again when the reader of the origin has gone without a word. Meanwhile they
// serve nobody, so the first of them goes to the origin.
func (c *Core) expireWhole(now time.Time) {
	for len(c.whole) > 0 && now.Sub(c.whole[0].since) >= patience {
		c.send(c.whole[0], &v1.SwarmPlan{})
		c.whole = c.whole[1:]
	}
}
