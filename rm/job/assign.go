package job

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/bobbin-run/bobbin/api/failure"
	"github.com/bobbin-run/bobbin/api/id"
	"github.com/bobbin-run/bobbin/api/jobfile"
	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// newAttempt completes a record that says where and how the attempt is to run.
func (j *Job) newAttempt(t *task, record *v1.AttemptRecord) (a *attempt) {
	name := id.Attempt{Task: j.taskID(t), Number: len(t.attempts)}
	record.Round, record.Attempt.Id, record.Attempt.State, record.Attempt.Assigned = j.record.Round, name.String(), assigned, j.now()
	j.update(t, func() { a = j.adopt(t, record) })
	j.save(a)
	j.fire(assign)
	return a
}

// start sends an attempt to its node.
func (j *Job) start(a *attempt) {
	assignment, err := j.assignment(a)
	if err != nil {
		j.abandon(a, failure.New(v1.Failure_BAD_SOURCE, "%v", err))
		return
	}
	j.sendStart(a.Node, assignment)
}

func (j *Job) sendStart(node string, assignment *v1.Assignment) {
	if j.token == "" {
		j.token = j.env.Token(j.summary.Id, false)
	}
	assignment.Job, assignment.User, assignment.JobToken = j.summary.Id, j.record.User, j.token
	for _, resource := range j.withCredentials(assignment.Resources) {
		if record := j.pins[source.OriginKey(resource)]; record != nil {
			assignment.Pins = append(assignment.Pins, j.pinFor(node, record))
		}
	}
	j.entrust(node, assignment)
	j.send(node, &v1.ManagerMessage{Kind: &v1.ManagerMessage_Start{Start: assignment}})
}

func (j *Job) assignment(a *attempt) (*v1.Assignment, error) {
	s := a.task.stage
	assignment := &v1.Assignment{Attempt: a.Id, Capacity: &v1.Capacity{
		CpuMillis: s.size.CPUMillis, Memory: s.size.Memory, Gpus: s.size.GPUs, Disk: s.size.Disk,
	}}
	if s.kind == publish {
		target := jobfile.Target(j.spec, s.published.spec, a.task.index)
		if target.Credential == "" {
			target.Credential = j.credentialFor(target.To)
		}
		assignment.Publication = j.publication(a, target)
		return assignment, nil
	}
	expanded, err := jobfile.Expand(j.spec, s.spec, a.task.index)
	if err != nil {
		return nil, err
	}
	assignment.Command, assignment.Env, assignment.Resources = expanded.Command, append(expanded.Env, j.environment(a)...), expanded.Resources
	assignment.Workdir, assignment.Network, assignment.Gated = s.spec.Workdir, s.spec.Network, s.spec.Gang
	assignment.KeepOutput, assignment.UploadOutput, assignment.Partitions = j.keepsOutput(s), j.uploadsOutput(s), s.partitions()
	assignment.ReportActivity, assignment.Secrets, assignment.Root = s.spec.StallTimeout != nil, s.spec.Secrets, s.spec.Root
	assignment.ReuseKey, assignment.Queued = s.reuseKey(), a.Queued
	if s.kind == driver {
		assignment.DriverToken = j.env.Token(a.Id, true)
	}
	for _, e := range s.upstream {
		if e.input != nil {
			resource, input := j.input(e, a.task.index)
			assignment.Resources, assignment.Inputs = append(assignment.Resources, resource), append(assignment.Inputs, input)
		}
	}
	return assignment, nil
}

func (j *Job) environment(a *attempt) []string {
	t, s := a.task, a.task.stage
	env := []string{
		"BOBBIN_JOB_ID=" + j.summary.Id,
		"BOBBIN_STAGE=" + s.spec.Name,
		"BOBBIN_TASK_ID=" + j.taskID(t).String(),
		"BOBBIN_TASK_INDEX=" + strconv.Itoa(t.index),
		"BOBBIN_TASK_COUNT=" + strconv.Itoa(int(s.spec.Tasks)),
		"BOBBIN_ATTEMPT_ID=" + a.Id,
		"BOBBIN_ATTEMPT=" + strconv.Itoa(slices.Index(t.attempts, a)-t.count((*attempt).takenBack)),
		"BOBBIN_NODE=" + a.Node,
	}
	if partitions := s.partitions(); partitions > 0 {
		env = append(env, fmt.Sprint("BOBBIN_PARTITIONS=", partitions))
	}
	if s.kind == cleanup {
		env = append(env, "BOBBIN_JOB_STATE="+j.record.Verdict.String())
	}
	if s.spec.Gang {
		env = append(env, j.gangEnv(a)...)
	}
	return env
}

// withCredentials names, in place, the credentials that resources get by their prefix.
func (j *Job) withCredentials(resources []*v1.Resource) []*v1.Resource {
	for _, resource := range resources {
		if resource.Credential == "" && resource.Visibility != v1.Resource_PUBLIC {
			resource.Credential = j.credentialFor(resource.Source)
		}
	}
	return resources
}

// credentialFor picks the longest prefix.
func (j *Job) credentialFor(raw string) (name string) {
	if len(j.record.Credentials) == 0 {
		return ""
	}
	parsed, err := source.Parse(raw)
	longest := 0
	for _, c := range j.record.Credentials {
		if err == nil && len(c.Prefix) > longest && c.Type == source.CredentialType(parsed.Kind) && source.Under(raw, c.Prefix) {
			name, longest = c.Name, len(c.Prefix)
		}
	}
	return name
}
