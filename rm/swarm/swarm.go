// Package swarm is the core that tells each large download where to get its bytes: from the origin, from a
// node that has them, or from a node that is getting them. The downloads of one source form a tree.
// It also tells them the digest that the tree's root has found.
//
// It does no I/O and saves nothing. Transfers go on without it, and a node that connects again repeats
// what each of its downloads does, and the digests that it has found for its jobs.
package swarm

import (
	"maps"
	"slices"
	"time"

	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// patience is how long downloads wait for busy peers, or for a digest, before one more of them goes to the origin.
const patience = 30 * time.Second

// Cluster is what the swarm reads of the nodes.
type Cluster interface {
	Peer(node string) *v1.Peer
	Connected(node string) bool
	// Holders has the nodes whose caches serve a key.
	Holders(key string) map[string]int64
}

// Job is what the manager, and not the node, knows of a download's job.
type Job struct {
	User string
	// Pinned is the job's digest for the source, if it has one.
	Pinned string
	// Company is set if other tasks might want the source too.
	Company bool
}

// Send is a plan for a node.
type Send struct {
	Node string
	Plan *v1.SwarmPlan
}

// Core holds the large downloads of all nodes.
type Core struct {
	cluster Cluster
	now     time.Time
	nodes   map[string]*node
	// uploads counts the downloads that read from each node.
	uploads map[string]int32
	groups  map[string]*group
	// stalled are the groups with a queue, oldest first.
	stalled []*group
	// digests are by the key of a group, and were last thinned out at forgot.
	digests map[string]*finding
	forgot  time.Time
	// whole have all their bytes, and wait for the digest, oldest first.
	whole   []*download
	outputs []Send
}

type node struct {
	offer     *v1.SwarmOffer
	downloads map[string]*download
}

// group is the downloads that are after the same bytes, in the same scope.
type group struct {
	key  string
	size int
	// servers pass on what they get. The search for one with a free upload goes on at next.
	servers []*download
	byNode  map[string]*download
	next    int
	// holders had all the bytes and a free upload when last looked at, idlest first.
	holders []string
	// queue has waited for a free upload since the last of the group went to the origin, or longer.
	queue []*download
	since time.Time
}

type download struct {
	node  string
	want  *v1.SwarmWant
	group *group
	job   Job
	since time.Time
	// parent is the node that it reads from, if any.
	parent string
	queued bool
}

// New returns a swarm without nodes.
func New(cluster Cluster) *Core {
	return &Core{cluster: cluster, nodes: map[string]*node{}, uploads: map[string]int32{}, groups: map[string]*group{}, digests: map[string]*finding{}}
}

// Drain returns the plans since the last call.
func (c *Core) Drain() []Send {
	outputs := c.outputs
	c.outputs = nil
	return outputs
}

// Size counts the downloads that it knows of.
func (c *Core) Size() (downloads int) {
	for _, g := range c.groups {
		downloads += g.size
	}
	return downloads
}

// Reset forgets a node's downloads, as it connects or is lost. Without an offer, it takes no further part.
func (c *Core) Reset(now time.Time, name string, offer *v1.SwarmOffer) {
	if n := c.nodes[name]; n != nil {
		for _, id := range slices.Sorted(maps.Keys(n.downloads)) {
			c.remove(n.downloads[id])
		}
	}
	if delete(c.nodes, name); offer != nil {
		c.nodes[name] = &node{offer, map[string]*download{}}
	}
	c.Tick(now)
}

// End forgets a download.
func (c *Core) End(now time.Time, name, id string) {
	if n := c.nodes[name]; n != nil && n.downloads[id] != nil {
		c.remove(n.downloads[id])
		c.Tick(now)
	}
}

// JobOf returns what was known of a download's job when it last spoke. The job may have ended since.
func (c *Core) JobOf(name string, want *v1.SwarmWant) (Job, bool) {
	if n := c.nodes[name]; n != nil {
		if d := n.downloads[want.Download]; d != nil && d.want.Job == want.Job {
			return d.job, true
		}
	}
	return Job{}, false
}

// Want takes the place of what a download has said before, unless it only gives a digest.
func (c *Core) Want(now time.Time, name string, want *v1.SwarmWant, job Job) {
	c.now = now
	defer c.Tick(now)
	n, key := c.nodes[name], source.WantKey(want, job.User)
	switch {
	case n == nil:
		return
	case want.Witnessed != "":
		c.witness(key, source.WantScope(want, job.User), want.Witnessed)
		return
	case want.Digest != "" && c.found(key) == "":
		// It is a job's, or an earlier manager's. Downloads that have none may be sent to this one.
		c.witness(key, source.WantScope(want, job.User), want.Digest)
	}
	if old := n.downloads[want.Download]; old != nil {
		c.remove(old)
	}
	if c.groups[key] == nil {
		c.groups[key] = &group{key: key, byNode: map[string]*download{}}
	}
	d := &download{node: name, want: want, group: c.groups[key], job: job, since: now}
	n.downloads[want.Download] = d
	d.group.size++
	switch {
	case want.Settled:
		c.attach(d, want.Parent, want.Serving == v1.SwarmWant_YES)
	case want.Whole:
		if !c.confirm(d) {
			c.whole = append(c.whole, d)
		}
	case !c.place(d):
		c.enqueue(d)
	}
}

// Tick gives the uploads that have come free to the downloads that wait.
func (c *Core) Tick(now time.Time) {
	c.now = now
	c.expireWhole(now)
	c.forgetDigests()
	c.stalled = slices.DeleteFunc(c.stalled, func(g *group) bool {
		for len(g.queue) > 0 {
			if d := g.queue[0]; !c.place(d) {
				if now.Sub(g.since) < patience {
					return false
				}
				g.since = now
				c.direct(d, "", "")
			}
			g.queue[0].queued, g.queue = false, g.queue[1:]
		}
		return true
	})
}

func (c *Core) enqueue(d *download) {
	g := d.group
	if !slices.Contains(c.stalled, g) {
		c.stalled, g.since = append(c.stalled, g), c.now
	}
	d.queued, g.queue = true, append(g.queue, d)
	c.send(d, &v1.SwarmPlan{Wait: true})
}

func (c *Core) send(d *download, plan *v1.SwarmPlan) {
	plan.Download, plan.Round = d.want.Download, d.want.Round
	c.outputs = append(c.outputs, Send{d.node, plan})
}

// direct sends a download to a node, or to the origin.
func (c *Core) direct(d *download, parent, key string) {
	plan := &v1.SwarmPlan{Digest: c.digestOf(d), Keep: len(c.nodes) > 1 && (d.job.Company || d.group.size > 1)}
	if parent != "" {
		plan.Peer, plan.Key, plan.Ticket = c.cluster.Peer(parent), key, source.Ticket(c.nodes[parent].offer.Secret, key)
	}
	c.attach(d, parent, d.want.Serving == v1.SwarmWant_YES || d.want.Serving == v1.SwarmWant_BY_COPY && plan.Keep)
	c.send(d, plan)
}

func (c *Core) attach(d *download, parent string, serves bool) {
	if d.parent = parent; parent != "" {
		c.uploads[parent]++
	}
	if g := d.group; serves && g.byNode[d.node] == nil {
		g.servers, g.byNode[d.node] = append(g.servers, d), d
	}
}

func (c *Core) remove(d *download) {
	g := d.group
	delete(c.nodes[d.node].downloads, d.want.Download)
	if d.parent != "" {
		if c.uploads[d.parent]--; c.uploads[d.parent] == 0 {
			delete(c.uploads, d.parent)
		}
	}
	if g.byNode[d.node] == d {
		delete(g.byNode, d.node)
		g.servers = without(g.servers, d)
	}
	if d.queued {
		g.queue = without(g.queue, d)
	}
	if d.want.Whole {
		c.whole = without(c.whole, d)
	}
	if g.size--; g.size == 0 {
		delete(c.groups, g.key)
	}
}

func without(downloads []*download, d *download) []*download {
	if at := slices.Index(downloads, d); at >= 0 {
		return slices.Delete(downloads, at, at+1)
	}
	return downloads
}
