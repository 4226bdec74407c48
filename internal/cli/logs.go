package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bobbin-run/bobbin/api/id"
	v1 "github.com/bobbin-run/bobbin/api/v1"
)

func (a *app) logsCommand() *cobra.Command {
	var follow, label bool
	cmd := &cobra.Command{
		Use:   "logs JOB|TASK|ATTEMPT",
		Short: "Print what tasks wrote to stdout and stderr",
		Long: "Print what tasks wrote, stdout to stdout and stderr to stderr. One task's output passes through\n" +
			"byte for byte; several tasks' output comes in whole lines.",
		Example: "  bobbin logs last -f --label\n  bobbin logs attempt_202701021530_0009_m_000003_0",
		Args:    takes("JOB, TASK or ATTEMPT"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			request := &v1.ReadLogsRequest{Id: args[0], Follow: follow}
			_, isTask := id.ParseTask(args[0])
			_, isAttempt := id.ParseAttempt(args[0])
			if isTask || isAttempt {
				return a.copyLogs(ctx, request, logStyle{label: label})
			}
			job, err := a.getJob(ctx, args[0])
			if err != nil {
				return err
			}
			request.Id = job.GetId()
			many := job.GetCounters().GetTasks() > 1 || len(job.GetStages()) > 1 || job.GetOpen()
			return a.copyLogs(ctx, request, logStyle{label: label, many: many})
		}),
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until it has ended")
	cmd.Flags().BoolVar(&label, "label", false, labelHelp)
	return cmd
}

const labelHelp = "start each line with its task, as [STAGE/INDEX]"

type logStyle struct{ many, label bool }

func taskLabel(attempt string) string {
	parsed, _ := id.ParseAttempt(attempt)
	return fmt.Sprintf("[%s/%d] ", parsed.Task.Stage, parsed.Task.Index)
}

// outputError is a failure to write to our own stdout or stderr.
type outputError struct{ error }

func (e outputError) Unwrap() error { return e.error }

// copyLogs writes logs to the console, each byte once, however often the connection breaks.
func (a *app) copyLogs(ctx context.Context, request *v1.ReadLogsRequest, style logStyle) error {
	var label func(string) string
	if style.label {
		label = taskLabel
	}
	stdout := newInterleaver(func(data []byte) error { return a.console.write(v1.Stream_STDOUT, data) }, label)
	stderr := newInterleaver(func(data []byte) error { return a.console.write(v1.Stream_STDERR, data) }, label)
	seen := positions{}
	handle := func(chunk *v1.ReadLogsResponse) (err error) {
		switch {
		case !seen.advance(chunk):
		case !style.many && !style.label:
			err = a.console.write(chunk.GetStream(), chunk.GetData())
		case chunk.GetStream() == v1.Stream_STDOUT:
			err = stdout.add(chunk.GetAttempt(), chunk.GetData(), chunk.GetEnd())
		default:
			err = stderr.add(chunk.GetAttempt(), chunk.GetData(), chunk.GetEnd())
		}
		if err != nil {
			return outputError{err}
		}
		return nil
	}
	err := a.persist(ctx, func() error {
		request.Resume = seen.resume()
		logs, err := a.client.Jobs.ReadLogs(ctx, request)
		if err != nil {
			return err
		}
		return receive(logs, handle)
	})
	return cmp.Or(err, stdout.flush(), stderr.flush())
}

// positions says how far each attempt's streams have been read.
type positions map[logStream]position

type logStream struct {
	attempt string
	stream  v1.Stream
}

type position struct {
	offset int64
	ended  bool
}

// advance reports whether the chunk is new.
func (p positions) advance(chunk *v1.ReadLogsResponse) bool {
	s := logStream{chunk.GetAttempt(), chunk.GetStream()}
	if p[s].ended {
		return false
	}
	if offset := max(p[s].offset, chunk.GetNextOffset()); offset > 0 {
		p[s] = position{offset, chunk.GetEnd()}
	}
	return true
}

func (p positions) resume() []*v1.ReadLogsRequest_Position {
	// The request must fit in one message. Ended streams that are left out come again, and are dropped.
	const maxEnded = 100_000
	var resume []*v1.ReadLogsRequest_Position
	for s, at := range p {
		if !at.ended || len(resume) < maxEnded {
			resume = append(resume, &v1.ReadLogsRequest_Position{Attempt: s.attempt, Stream: s.stream, Offset: at.offset})
		}
	}
	return resume
}
