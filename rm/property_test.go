package rm_test

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/bobbin-run/bobbin/api/id"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/rm"
	"github.com/bobbin-run/bobbin/rm/job"
	"github.com/bobbin-run/bobbin/statemachine"
)

// TestMain gives the properties defaults that -rapid.seed and -rapid.checks override.
func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.checks", "200")
	os.Exit(m.Run())
}

// dice are drawn up front, so that a run can be repeated on a second core.
type dice struct {
	rolls []uint16
	next  int
}

func (d *dice) roll(sides int) int {
	d.next++
	// Mixing in the position undoes rapid's liking for small numbers.
	sum := sha256.Sum256(fmt.Append(nil, d.rolls[d.next%len(d.rolls)], d.next))
	return (int(sum[0])<<8 | int(sum[1])) % sides
}

func pick[T any](d *dice, from ...T) T { return from[d.roll(len(from))] }

// chaos is a world in which anything happens.
type chaos struct {
	*world
	*dice
	t *rapid.T
	// sent are all reports so far, to be repeated.
	sent []func()
	// read has the attempts whose outputs each attempt was given.
	read  map[string][]string
	trace []byte
}

func TestAnyHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rolls := rapid.SliceOfN(rapid.Uint16(), 4, 4).Draw(t, "dice")
		steps := 200 - rapid.IntRange(0, 199).Draw(t, "steps left out")
		if !slices.Equal(runChaos(t, rolls, steps), runChaos(t, rolls, steps)) {
			t.Fatal("equal inputs gave different outputs")
		}
	})
}

func runChaos(t *rapid.T, rolls []uint16, steps int) (trace []byte) {
	c := &chaos{world: newWorld(), dice: &dice{rolls: rolls}, t: t, read: map[string][]string{}}
	c.observe = c.record
	for _, name := range []string{"n1", "n2", "n3", "n4"} {
		c.addNode(name, "", "", 3)
	}
	c.submitRandom()
	for range steps {
		c.act()
		if c.roll(4) > 0 {
			c.settle()
		}
		c.checkNodes()
	}
	c.checkRestore()
	c.calm()
	c.checkRestore()
	for _, j := range c.jobs {
		c.checkOutputs(j)
	}
	return c.trace
}

func (c *chaos) record(outputs []rm.Output) {
	for _, output := range outputs {
		var message proto.Message
		switch o := output.(type) {
		case statemachine.Record:
			c.trace, message = append(c.trace, o.Key...), o.Value
		case rm.ToNode:
			c.trace, message = append(c.trace, byte(o.Session)), o.Message
			for _, input := range o.Message.GetStart().GetInputs() {
				for _, location := range input.Locations {
					if location.Peer == nil {
						c.t.Fatalf("%s reads from a lost node", o.Message.GetStart().Attempt)
					}
					c.read[o.Message.GetStart().Attempt] = append(c.read[o.Message.GetStart().Attempt], location.Attempts...)
				}
			}
		}
		c.trace, _ = proto.MarshalOptions{Deterministic: true}.MarshalAppend(c.trace, message)
	}
}

func (c *chaos) submitRandom() {
	file := pick(c.dice, "", "", "setup: {command: [s]}\n") + pick(c.dice, "", "", "cleanup: {command: [c]}\n") +
		pick(c.dice, "", "", "", "", "open: true\nlease: 1h\n", "driver: {command: [d]}\n") +
		pick(c.dice, "", "", "", "priority: high\n", "placement: pack\n", "max_cpus: 9\n", "timeout: 30s\n") + "stages:\n"
	tasks := 1 + c.roll(4)
	for i := range 1 + c.roll(4) {
		keys := []string{fmt.Sprintf("name: %c, command: [w], tasks: %d, attempts: %d", 'a'+i, tasks, 1+c.roll(3))}
		keys = append(keys, pick(c.dice, "cpu: 1", "cpu: 2", "cpu: 1, gang: true, network: host", "speculate: true", "parallel: 1",
			"max_failed_percent: 50", "max_failed_percent: 100", "at_most_once: true"))
		keys = append(keys, pick(c.dice, "keep_going: false", "keep_going: true"))
		keys = append(keys, pick(c.dice, "env: {}", "task_timeout: 3s", "stall_timeout: 3s", `publish: "s3://bucket/`+fmt.Sprint(i)+`/"`, `resources: ["https://example.org/r"]`))
		var inputs []string
		for from := range i {
			if take := pick(c.dice, "", "all", "partition", "index", "index"); take != "" {
				inputs = append(inputs, fmt.Sprintf("{stage: %c, take: %s}", 'a'+from, take))
			}
		}
		file += fmt.Sprintf("- {%s, inputs: [%s]}\n", strings.Join(keys, ", "), strings.Join(inputs, ", "))
	}
	c.t.Log(file)
	if reply := c.submit(pick(c.dice, "ann", "bob"), file, false); reply.Err != nil {
		c.t.Fatal(reply.Err)
	}
}

func (c *chaos) act() {
	a := pick(c.dice, c.agents...)
	switch roll := c.roll(100); {
	case a.session == 0 && roll < 30:
		c.connect(a)
	case roll < 66 && len(a.containers) > 0:
		c.reportRandom(a, a.containers[pick(c.dice, a.attempts()...)])
	case roll < 70 && len(c.sent) > 0:
		pick(c.dice, c.sent...)()
	case roll < 76:
		c.advance(pick(c.dice, tick, 2*time.Second))
	case roll < 78:
		a.slow = !a.slow
	case roll < 80:
		c.disconnect(a)
	case roll < 83:
		c.disconnect(a)
		c.advance(lostAfter + tick)
	case roll < 84:
		c.disconnect(a)
		clear(a.containers)
	case roll < 86:
		c.restart()
	case roll < 88:
		c.checkRestore()
	case roll < 92:
		c.submitRandom()
	default:
		c.command(a, c.jobs[1+c.roll(len(c.jobs))])
	}
}

func (c *chaos) command(a *agent, j *job.Job) {
	name := j.ID().String()
	switch roll := c.roll(8); {
	case j.State().Ended():
		c.step(rm.Retry{Saved: c.savedJob(j.ID().Number)})
	case roll == 0:
		c.step(rm.Cancel{Job: name, Fail: c.roll(2) == 0})
	case roll < 3 && len(a.containers) > 0:
		attempt := pick(c.dice, a.attempts()...)
		c.step(rm.Cancel{Job: a.containers[attempt].Job, Attempt: attempt, Fail: c.roll(2) == 0})
	case roll < 6:
		stage := &v1.StageSpec{Name: pick(c.dice, "", "a", "x"), Tasks: int32(1 + c.roll(3)), Command: []string{"w"}}
		if c.roll(2) == 0 {
			stage.Inputs = []*v1.StageInput{{Stage: "a", Take: v1.StageInput_Take(c.roll(3))}}
		}
		c.step(rm.Request{Job: name, Stage: stage})
	default:
		c.step(rm.Release{Job: name, Tasks: []string{id.Task{Job: j.ID(), Stage: pick(c.dice, "a", "b", "x"), Index: c.roll(2)}.String()}})
	}
}

func (c *chaos) reportRandom(a *agent, k *container) {
	report := &v1.Report{Attempt: k.Attempt, Phase: v1.Report_DONE}
	switch roll := c.roll(20); {
	case k.report.Phase == v1.Report_DONE:
		report = k.report
	case roll < 2:
		report.Failure = &v1.Failure{Reason: pick(c.dice, v1.Failure_EXIT_CODE, v1.Failure_EXIT_CODE, v1.Failure_NODE_FAULT, v1.Failure_BAD_SOURCE)}
	case roll < 5 && len(c.read[k.Attempt]) > 0 && k.report.Phase == v1.Report_LOCALIZING:
		report.Failure = &v1.Failure{Reason: v1.Failure_INPUT_LOST, LostAttempts: []string{pick(c.dice, c.read[k.Attempt]...)}}
	case k.Gated && !k.proceeds:
		report.Phase = v1.Report_LOCALIZED
	case roll < 10:
		report.Phase, report.Progress = v1.Report_RUNNING, pick(c.dice, 0, 0.1, 0.9)
	default:
		report = k.success(pick(c.dice, "x", "x", "y"))
	}
	c.report(a, report)
	c.sent = append(c.sent, func() {
		// A stream keeps its order, so only what is over can be heard of again.
		if a.containers[k.Attempt] == nil {
			c.send(a, &v1.AgentMessage{Kind: &v1.AgentMessage_Report{Report: report}})
		}
	})
}

// calm stops the faults, after which every job must end and leave nothing.
func (c *chaos) calm() {
	for _, a := range c.agents {
		a.slow = false
		c.connect(a)
	}
	for number := range len(c.jobs) {
		c.step(rm.Close{Job: c.jobs[number+1].ID().String()})
	}
	for quiet := 0; quiet < 16; quiet++ {
		c.advance(tick)
		c.checkNodes()
		if c.succeedAll() > 0 {
			quiet = 0
		}
		if c.now.Sub(c.jobs[1].View().Submitted.AsTime()) > time.Hour {
			c.t.Fatal("the jobs run for ever")
		}
	}
	for _, j := range c.jobs {
		if !j.State().Ended() {
			c.t.Fatalf("%s never ends: %v\n%v", j.ID(), j.Explain(), j.View())
		}
	}
	nodes, _ := c.core.Nodes.List("", 10)
	for i, n := range nodes {
		if a := c.agents[i]; proto.Size(n.Used) > 0 || n.Containers > 0 || len(a.containers)+len(a.jobs) > 0 {
			c.t.Fatalf("left behind: %v %v %v", n, a.attempts(), a.jobs)
		}
	}
}

func (c *chaos) checkNodes() {
	for _, n := range c.core.Nodes.Nodes() {
		if !n.Used.Fits(n.Capacity) || n.Used.CPUMillis < 0 {
			c.t.Fatalf("%s uses %v of %v", n.Name, n.Used, n.Capacity)
		}
	}
}

// checkOutputs demands one winner a task, and that a job which succeeded read only outputs like those that count.
func (c *chaos) checkOutputs(j *job.Job) {
	winners := map[string]*v1.Attempt{}
	for _, task := range tasksOf(j) {
		for _, a := range task.Attempts {
			if a.State == v1.Attempt_SUCCEEDED && !a.Withdrawn {
				if winners[task.Id] != nil {
					c.t.Fatalf("two winners: %v", task)
				}
				winners[task.Id] = a
			}
		}
	}
	for _, reader := range winners {
		for _, name := range c.read[reader.Id] {
			producer, _ := id.ParseAttempt(name)
			if winner := winners[producer.Task.String()]; j.State() == v1.Job_SUCCEEDED && winner != nil && winner.Output.Digest != j.Attempt(name).Output.Digest {
				c.t.Fatalf("%s read %s, but %s counts", reader.Id, name, winner.Id)
			}
		}
	}
}

// checkRestore compares each job with what its records give.
func (c *chaos) checkRestore() {
	// That an attempt runs is saved at the next tick.
	c.step(rm.Tick{})
	core := c.restored()
	for number, live := range c.jobs {
		restored := core.Job(live.ID().String())
		if live.State().Ended() {
			restored = job.Restore(&job.Env{Now: c.now, Machines: job.NewMachines(), Cluster: core.Nodes}, c.savedJob(number))
		} else if restored == nil {
			// It only waited for nodes that have nothing of it on record.
			if !live.Decided() {
				c.t.Fatalf("%s is gone", live.ID())
			}
			continue
		}
		if want, got := durable(live), durable(restored); !slices.EqualFunc(want, got, proto.Equal) {
			c.t.Fatalf("live:\n%v\nrestored:\n%v", want, got)
		}
		c.checkOutputs(live)
	}
}

// durable is a job's view and tasks, less what the nodes and the scheduler say again after a restart.
func durable(j *job.Job) []proto.Message {
	view := j.View()
	view.Waiting, view.Progress = "", 0
	for _, stage := range view.Stages {
		stage.Progress = 0
	}
	messages := []proto.Message{view}
	for _, task := range tasksOf(j) {
		task.Progress = 0
		for _, a := range task.Attempts {
			if !a.State.Ended() {
				a.State, a.Progress = 0, 0
			}
		}
		messages = append(messages, task)
	}
	return messages
}
