package swarm

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// cluster has connected nodes, and keeps the latest plan of each.
type cluster struct {
	*Core
	holders map[string]map[string]int64
	plans   map[string]*v1.SwarmPlan
	now     time.Time
}

func (c *cluster) Peer(node string) *v1.Peer           { return &v1.Peer{Node: node} }
func (c *cluster) Connected(string) bool               { return true }
func (c *cluster) Holders(key string) map[string]int64 { return c.holders[key] }

func newCluster(nodes int, uploads int32) *cluster {
	c := &cluster{holders: map[string]map[string]int64{}, plans: map[string]*v1.SwarmPlan{}}
	c.Core = New(c)
	for i := range nodes {
		c.Reset(c.now, fmt.Sprint(i), &v1.SwarmOffer{Uploads: uploads, Secret: fmt.Append(nil, i)})
	}
	return c
}

func wanting(serving v1.SwarmWant_Serving, avoid ...string) *v1.SwarmWant {
	return &v1.SwarmWant{Download: "d", Job: "j", SourceKey: "s", Version: "v", Serving: serving, Avoid: avoid}
}

func witnessing(digest string) *v1.SwarmWant {
	want := wanting(v1.SwarmWant_YES)
	want.Witnessed = digest
	return want
}

func whole() *v1.SwarmWant {
	want := wanting(v1.SwarmWant_YES)
	want.Whole, want.Round = true, 2
	return want
}

func (c *cluster) hold(digest string, nodes ...string) (key string) {
	key = source.SwarmKey(source.Scope{User: "ann"}, digest, "")
	c.holders[key] = map[string]int64{}
	for _, node := range nodes {
		c.holders[key][node] = 1
	}
	return key
}

func (c *cluster) ask(node string, want *v1.SwarmWant) *v1.SwarmPlan {
	c.Want(c.now, node, want, Job{User: "ann"})
	return c.plan(node)
}

func (c *cluster) plan(node string) *v1.SwarmPlan {
	for _, send := range c.Drain() {
		c.plans[send.Node] = send.Plan
	}
	return c.plans[node]
}

func expect(t *testing.T, plan *v1.SwarmPlan, want string) {
	t.Helper()
	got := "origin"
	if plan.Wait {
		got = "wait"
	} else if plan.Peer != nil {
		got = plan.Peer.Node
	}
	if got != want {
		t.Errorf("the plan is %s, not %s", got, want)
	}
}

func TestThousandsFormOneShallowTree(t *testing.T) {
	c := newCluster(5000, 4)
	depths := map[string]int{}
	for i := range 5000 {
		plan := c.ask(fmt.Sprint(i), wanting(v1.SwarmWant_YES))
		if plan.Wait || (plan.Peer == nil) != (i == 0) {
			t.Fatalf("node %d got %v", i, plan)
		}
		depths[fmt.Sprint(i)] = depths[plan.Peer.GetNode()] + 1
	}
	if deepest := slices.Max(slices.Collect(maps.Values(depths))); deepest != 7 {
		t.Errorf("the tree has %d levels", deepest)
	}
}

func TestBusyPeersAreWaitedForButNotForEver(t *testing.T) {
	c := newCluster(5, 1)
	key := c.hold("sha256:a", "0")
	c.ask("0", witnessing("sha256:a"))
	if plan := c.ask("1", wanting(v1.SwarmWant_NO)); plan.Ticket != source.Ticket([]byte("0"), key) {
		t.Errorf("no ticket of the holder: %v", plan)
	}
	expect(t, c.ask("2", wanting(v1.SwarmWant_NO)), "wait")
	expect(t, c.ask("3", wanting(v1.SwarmWant_YES)), "wait")
	expect(t, c.ask("4", wanting(v1.SwarmWant_YES)), "wait")
	c.End(c.now, "1", "d")
	expect(t, c.plan("2"), "0")
	expect(t, c.plan("3"), "wait")
	c.Tick(c.now.Add(patience))
	expect(t, c.plan("3"), "origin")
	expect(t, c.plan("4"), "3")
}

func TestTheDigestIsThatOfTheOriginsReader(t *testing.T) {
	c := newCluster(5, 4)
	c.hold("sha256:wrong", "4")
	expect(t, c.ask("0", wanting(v1.SwarmWant_YES)), "origin")
	expect(t, c.ask("1", wanting(v1.SwarmWant_YES)), "0")
	if plan := c.ask("1", whole()); plan.Round == 2 {
		t.Errorf("before the root has spoken, the answer is %v", plan)
	}
	c.ask("0", witnessing("sha256:right"))
	if waiting, later := c.plan("1"), c.ask("2", wanting(v1.SwarmWant_YES)); waiting.Digest != "sha256:right" || later.Digest != "sha256:right" {
		t.Errorf("the answers are %v and %v", waiting, later)
	}
	other := wanting(v1.SwarmWant_YES)
	other.Version = "w"
	if plan := c.ask("3", other); plan.Digest != "" || plan.Peer != nil {
		t.Errorf("another version gets %v", plan)
	}
}

func TestADigestIsKeptWhileItLeadsToANode(t *testing.T) {
	c := newCluster(2, 4)
	kept := func(want int) {
		t.Helper()
		for range 3 {
			c.now = c.now.Add(digestGrace)
			c.Tick(c.now)
		}
		if len(c.digests) != want {
			t.Fatalf("%d digests are kept, not %d", len(c.digests), want)
		}
	}
	c.ask("0", wanting(v1.SwarmWant_YES))
	c.ask("0", witnessing("sha256:a"))
	kept(1)
	c.End(c.now, "0", "d")
	c.hold("sha256:a", "0")
	kept(1)
	expect(t, c.ask("1", wanting(v1.SwarmWant_NO)), "0")
	c.End(c.now, "1", "d")
	c.hold("sha256:a")
	kept(0)

	c.hold("sha256:a", "0")
	for version := range maxDigests + 1 {
		want := witnessing("sha256:a")
		want.Version = fmt.Sprint(version)
		c.ask("0", want)
	}
	kept(0)
}

func TestWithoutTheRootsWordOneNodeGoesToTheOrigin(t *testing.T) {
	c := newCluster(3, 4)
	c.ask("1", whole())
	c.ask("2", whole())
	c.now = c.now.Add(patience)
	c.Tick(c.now)
	if first, second := c.plan("1"), c.plan("2"); first.GetRound() != 2 || second.GetRound() != 2 || first.Digest+second.Digest != "" {
		t.Fatalf("the answers are %v and %v", first, second)
	}
	expect(t, c.ask("1", wanting(v1.SwarmWant_YES)), "origin")
	expect(t, c.ask("2", wanting(v1.SwarmWant_YES)), "1")
}

// counting counts how often the swarm looks at a node.
type counting struct {
	*cluster
	looks int
}

func (c *counting) Connected(string) bool {
	c.looks++
	return true
}

func TestManyHoldersAreTakenInTurns(t *testing.T) {
	const holders = 2000
	c := &counting{cluster: newCluster(2*holders, 4)}
	c.Core.cluster = c
	c.hold("sha256:a", slices.Sorted(maps.Keys(c.nodes))[:holders]...)
	c.ask("0", witnessing("sha256:a"))
	chosen := map[string]bool{}
	for _, node := range slices.Sorted(maps.Keys(c.nodes))[holders:] {
		chosen[c.ask(node, wanting(v1.SwarmWant_NO)).Peer.GetNode()] = true
	}
	if len(chosen) != holders || c.looks > 3*holders {
		t.Errorf("%d holders were chosen, with %d looks", len(chosen), c.looks)
	}
}

func TestANewManagerLearnsTheTree(t *testing.T) {
	c := newCluster(4, 1)
	for node, parent := range []string{"", "0", "1"} {
		want := wanting(v1.SwarmWant_YES)
		want.Settled, want.Parent = true, parent
		if plan := c.ask(fmt.Sprint(node), want); plan != nil {
			t.Errorf("a settled download got %v", plan)
		}
	}
	expect(t, c.ask("3", wanting(v1.SwarmWant_YES)), "2")
	expect(t, c.ask("1", wanting(v1.SwarmWant_YES, "0")), "origin")
}

func TestACopyIsKeptOnlyIfSomeoneMayWantIt(t *testing.T) {
	alone := newCluster(1, 4)
	alone.Want(alone.now, "0", wanting(v1.SwarmWant_BY_COPY), Job{Company: true})
	c := newCluster(3, 4)
	if alone.plan("0").Keep || c.ask("0", wanting(v1.SwarmWant_BY_COPY)).Keep {
		t.Error("a copy is kept for nobody")
	}
	expect(t, c.ask("1", wanting(v1.SwarmWant_BY_COPY)), "origin")
	expect(t, c.ask("2", wanting(v1.SwarmWant_BY_COPY)), "1")
}

func TestPlansHaveNoCircleAndKeepTheBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const nodes = 7
		uploads := rapid.Int32Range(1, 3).Draw(t, "uploads")
		c := newCluster(nodes, uploads)
		anyNode := rapid.Map(rapid.IntRange(0, nodes-1), func(i int) string { return fmt.Sprint(i) })
		serving := rapid.SliceOfN(rapid.Int32Range(0, 2), nodes, nodes).Draw(t, "serving")
		// A download that ends early takes its readers with it.
		var end func(string)
		end = func(node string) {
			c.End(c.now, node, "d")
			c.plan("")
			delete(c.plans, node)
			for _, reader := range slices.Sorted(maps.Keys(c.plans)) {
				if c.plans[reader].GetPeer().GetNode() == node {
					end(reader)
				}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"ask": func(t *rapid.T) {
				node, avoid := rapid.IntRange(0, nodes-1).Draw(t, "node"), rapid.SliceOfN(anyNode, 0, 2).Draw(t, "avoid")
				if plan := c.ask(fmt.Sprint(node), wanting(v1.SwarmWant_Serving(serving[node]), avoid...)); slices.Contains(avoid, plan.Peer.GetNode()) {
					t.Fatalf("it is sent to a node that it avoids: %v", plan)
				}
			},
			"end": func(t *rapid.T) { end(anyNode.Draw(t, "node")) },
			"wait": func(*rapid.T) {
				c.now = c.now.Add(patience / 2)
				c.Tick(c.now)
			},
			"": func(t *rapid.T) {
				c.plan("")
				readers := map[string]int32{}
				for node, plan := range c.plans {
					if readers[plan.Peer.GetNode()]++; plan.Peer != nil && readers[plan.Peer.Node] > uploads {
						t.Fatalf("%s has too many readers", plan.Peer.Node)
					}
					for steps := 0; node != ""; node, steps = c.plans[node].GetPeer().GetNode(), steps+1 {
						if steps > nodes {
							t.Fatalf("a circle: %v", c.plans)
						}
					}
				}
				if c.Size() != len(c.plans) {
					t.Fatalf("it knows of %d downloads, not %d", c.Size(), len(c.plans))
				}
			},
		})
	})
}
