package chaos

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/bobbin-run/bobbin/api/id"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

// check holds a job that has ended against what the witness heard and what the origin served.
func (r *run) check(ctx context.Context, j *job) error {
	logs, err := insist(ctx, j.readLogs)
	if err != nil {
		return fmt.Errorf("its logs cannot be read: %w", err)
	}
	problems := []error{r.witness.complaint(), r.checkOutcome(j)}
	var seen []string
	for _, stage := range j.spec.Stages {
		for _, task := range j.tasks[stage.Name] {
			problems = append(problems, checkOneCounts(task))
			counted := 0
			for _, a := range task.Attempts {
				for _, resource := range a.Resources {
					if resource.State == v1.ResourceStatus_FETCHED && resource.Peer != "" {
						r.tally.add("downloads from peers", resource.Name)
					}
				}
				s, started := r.witness.startOf(a.Id)
				if started {
					seen = append(seen, strings.Join(s.stamps, " "))
				}
				fails := stage.Env["FAILING"] == fmt.Sprint(task.Index) && counted == 0
				if a.Failure.GetReason() != v1.Failure_TAKEN_BACK {
					counted++
				}
				if started && stage.Reuse {
					r.tally.add("attempts", "with reuse")
				}
				if err := errors.Join(r.checkEnding(a, fails), r.checkLogs(a, logs[a.Id])); err != nil {
					problems = append(problems, fmt.Errorf("%s: %w", a.Id, err))
				}
			}
		}
	}
	problems = append(problems, j.checkVersions(slices.Compact(seen)))
	if err := errors.Join(problems...); err != nil || j.Outcome != v1.Job_SUCCEEDED {
		return err
	}
	return r.checkAnswer(ctx, j)
}

func (r *run) checkOutcome(j *job) error {
	reason, kind := j.Failure.GetReason(), j.Outcome.String()
	if j.Outcome == v1.Job_FAILED {
		kind += ": " + reason.String()
	}
	r.tally.add("jobs", kind)
	changed := slices.ContainsFunc(sources, func(source string) bool { return j.oldest[source] != j.newest[source] })
	switch {
	case j.Outcome == v1.Job_SUCCEEDED, j.Outcome == v1.Job_CANCELLED && j.cancelAfter > 0:
	case reason == v1.Failure_SOURCE_CHANGED && changed:
		// No node that could be reached still had the job's version.
	case reason == v1.Failure_INPUT_LOST:
		// One output was lost more often than a task is rerun.
	default:
		return fmt.Errorf("it is %s for no good reason: %v", j.Outcome, j.Failure)
	}
	return nil
}

func checkOneCounts(task *v1.Task) error {
	counting := slices.DeleteFunc(slices.Clone(task.Attempts), func(a *v1.Attempt) bool { return a.State != v1.Attempt_SUCCEEDED || a.Withdrawn })
	if len(counting) > 1 {
		return fmt.Errorf("%d attempts of %s count", len(counting), task.Id)
	}
	return nil
}

// checkEnding lets an attempt that ran end only as its program did, or for a cause that was really there.
func (r *run) checkEnding(a *v1.Attempt, fails bool) error {
	s, started := r.witness.startOf(a.Id)
	reason := a.Failure.GetReason()
	r.tally.add("attempts", strings.TrimSuffix(fmt.Sprint(a.State, ": ", reason), ": REASON_UNSPECIFIED"))
	switch {
	case a.State < v1.Attempt_SUCCEEDED:
		return fmt.Errorf("it is still %s", a.State)
	case a.State == v1.Attempt_SUCCEEDED:
		if !started || fails {
			return errors.New("its exit code was not kept: it cannot have succeeded")
		}
	case reason == v1.Failure_EXIT_CODE:
		if !started || !fails || a.Failure.ExitCode != plannedExit(s) {
			return fmt.Errorf("its exit code was not kept: %v", a.Failure)
		}
	case !started, reason == v1.Failure_CANCELLED, reason == v1.Failure_ABORTED, reason == v1.Failure_INPUT_LOST:
	case reason == v1.Failure_NODE_LOST && a.Failure.Message == "node "+a.Node+" was lost":
	case a.Node == cramped && (reason == v1.Failure_NO_ROOM || strings.Contains(a.Failure.GetMessage(), "has less than 64 MiB free")):
	default:
		return fmt.Errorf("it ran, and its result was thrown away: %v", a.Failure)
	}
	return nil
}

// checkLogs wants the whole logs of a program that ended by itself, and otherwise a beginning of them.
func (r *run) checkLogs(a *v1.Attempt, got [2]string) error {
	want := [2]string{a.Id + " begins\n"}
	if s, started := r.witness.startOf(a.Id); started {
		want[v1.Stream_STDOUT] += fmt.Sprintln("start", s.number)
		want[v1.Stream_STDERR] += fmt.Sprintln("stderr of start", s.number)
	}
	whole := a.State == v1.Attempt_SUCCEEDED || a.Failure.GetReason() == v1.Failure_EXIT_CODE
	if got != want && (whole || !strings.HasPrefix(want[0], got[0]) || !strings.HasPrefix(want[1], got[1]) && a.Node != cramped) {
		return fmt.Errorf("its logs were not kept: they are %q, not %q", got, want)
	}
	return nil
}

func (j *job) readLogs(ctx context.Context) (map[string][2]string, error) {
	stream, err := j.user.Jobs.ReadLogs(ctx, &v1.ReadLogsRequest{Id: j.Id})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	logs := map[string][2]string{}
	for {
		part, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			return logs, nil
		} else if err != nil {
			return nil, err
		}
		both := logs[part.Attempt]
		both[part.Stream] += string(part.Data)
		logs[part.Attempt] = both
	}
}

// checkVersions takes the different sets of stamps that the job's attempts saw, whether they counted or not.
func (j *job) checkVersions(seen []string) error {
	if len(seen) == 0 {
		return nil
	} else if len(seen) > 1 {
		return fmt.Errorf("its tasks saw different versions: %q", seen)
	}
	for i, stamp := range strings.Fields(seen[0]) {
		source, owner := sources[i], "anyone"
		if source == "private" {
			owner = j.user.name
		}
		reader, number, _ := strings.Cut(stamp, ":")
		if reader != owner {
			return fmt.Errorf("%s got another user's copy of the %s source: %s", j.user.name, source, stamp)
		}
		if version, err := strconv.Atoi(number); err != nil || version < j.oldest[source] || version > j.newest[source] {
			return fmt.Errorf("it got a stale copy of the %s source: version %s, not %d to %d", source, number, j.oldest[source], j.newest[source])
		}
	}
	return nil
}

// checkAnswer compares the last stage's outputs with what the attempts that count must have made.
func (r *run) checkAnswer(ctx context.Context, j *job) error {
	for _, stage := range j.spec.Stages {
		if len(j.tasks[stage.Name]) != int(stage.Tasks) {
			return fmt.Errorf("it succeeded with %d of the %d tasks of %s", len(j.tasks[stage.Name]), stage.Tasks, stage.Name)
		}
	}
	last := len(j.spec.Stages) - 1
	for index, task := range j.tasks[j.spec.Stages[last].Name] {
		got, err := insist(ctx, func(ctx context.Context) (string, error) { return j.readOutput(ctx, task) })
		if err != nil {
			return fmt.Errorf("the output of %s cannot be read: %w", task.Id, err)
		}
		if want := r.answer(j, last, index, 0); got != want {
			return fmt.Errorf("wrong answer from %s:\n  %q, not\n  %q", task.Id, got, want)
		}
	}
	return nil
}

// answer is one file of a task's output, had each task been run by its last successful attempt alone.
func (r *run) answer(j *job, stage, index, part int) string {
	spec, text := j.spec.Stages[stage], "no attempt succeeded\n"
	for _, a := range j.tasks[spec.Name][index].Attempts {
		if s, _ := r.witness.startOf(a.Id); a.State == v1.Attempt_SUCCEEDED {
			text = fmt.Sprintln("start", s.number, "part", part)
		}
	}
	for _, input := range spec.Inputs {
		// A shell lists their folders in the order of text.
		byText := func(a, b *v1.Task) int { return strings.Compare(fmt.Sprint(a.Index), fmt.Sprint(b.Index)) }
		for _, task := range slices.SortedFunc(slices.Values(j.tasks[input.Stage]), byText) {
			producer := int(task.Index)
			if input.Take == v1.StageInput_PARTITION {
				text += r.answer(j, stage-1, producer, index)
			} else if input.Take == v1.StageInput_ALL || producer == index {
				text += r.answer(j, stage-1, producer, 0)
			}
		}
	}
	return text
}

func (j *job) readOutput(ctx context.Context, task *v1.Task) (string, error) {
	blob, err := j.user.ReadBlob(ctx, &v1.ReadBlobRequest{Job: j.Id, Sha256: task.Output.GetSha256()})
	if err != nil {
		return "", err
	}
	defer blob.Close()
	for files := tar.NewReader(blob); ; {
		if header, err := files.Next(); err != nil {
			return "", err
		} else if path.Base(header.Name) == "0" {
			text, err := io.ReadAll(files)
			return string(text), err
		}
	}
}

// checkEachJobOnce finds jobs that were forgotten after their end, or doubled by a repeated submission.
func (r *run) checkEachJobOnce(ctx context.Context) error {
	listed := 0
	for request := (&v1.ListJobsRequest{}); ; {
		page, err := insist(ctx, func(ctx context.Context) (*v1.ListJobsResponse, error) { return r.admin.Jobs.ListJobs(ctx, request) })
		if err != nil {
			return err
		}
		if *soak > 0 {
			// The older ones have expired, but jobs are numbered in a row.
			newest, _ := id.ParseJob(page.Jobs[0].Id)
			listed = newest.Number
			break
		}
		listed += len(page.Jobs)
		if request.PageToken = page.NextPageToken; request.PageToken == "" {
			break
		}
	}
	if submitted := r.tally.total("jobs"); listed != submitted {
		return fmt.Errorf("%d jobs were acknowledged, and the manager lists %d", submitted, listed)
	}
	return nil
}
