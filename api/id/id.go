// Package id formats and parses the IDs of jobs, tasks and attempts. It stores nothing.
package id

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Job names a job: job_202701021530_0009. The number alone is unique in a cluster.
type Job struct {
	// Epoch is the minute, in UTC, at which the manager that took the job started.
	Epoch  string
	Number int
}

// Task names one task of a stage: task_202701021530_0009_m_000000.
type Task struct {
	Job   Job
	Stage string
	Index int
}

// Attempt names one run of a task: attempt_202701021530_0009_m_000000_0.
type Attempt struct {
	Task   Task
	Number int
}

// Epoch returns the epoch of a manager that starts at t.
func Epoch(t time.Time) string { return t.UTC().Format("200601021504") }

func (j Job) String() string { return fmt.Sprintf("job_%s_%04d", j.Epoch, j.Number) }

func (t Task) String() string {
	return fmt.Sprintf("task_%s_%04d_%s_%06d", t.Job.Epoch, t.Job.Number, t.Stage, t.Index)
}

func (a Attempt) String() string {
	return "attempt" + strings.TrimPrefix(a.Task.String(), "task") + "_" + strconv.Itoa(a.Number)
}

const (
	jobPart  = `_(\d{12})_(\d{1,15})`
	taskPart = jobPart + `_([A-Za-z0-9][A-Za-z0-9_-]*)_(\d{6,9})`
)

var (
	jobForm     = regexp.MustCompile(`^job` + jobPart + `$`)
	taskForm    = regexp.MustCompile(`^task` + taskPart + `$`)
	attemptForm = regexp.MustCompile(`^attempt` + taskPart + `_(\d{1,9})$`)
)

// ParseJob reads a job's ID.
func ParseJob(s string) (Job, bool) {
	m := jobForm.FindStringSubmatch(s)
	if m == nil {
		return Job{}, false
	}
	return jobFrom(m), true
}

// ParseTask reads a task's ID.
func ParseTask(s string) (Task, bool) {
	m := taskForm.FindStringSubmatch(s)
	if m == nil {
		return Task{}, false
	}
	return taskFrom(m), true
}

// ParseAttempt reads an attempt's ID.
func ParseAttempt(s string) (Attempt, bool) {
	m := attemptForm.FindStringSubmatch(s)
	if m == nil {
		return Attempt{}, false
	}
	return Attempt{taskFrom(m), number(m[5])}, true
}

// JobOf returns the job that a job, task or attempt ID belongs to.
func JobOf(s string) (Job, bool) {
	if a, ok := ParseAttempt(s); ok {
		return a.Task.Job, true
	}
	if t, ok := ParseTask(s); ok {
		return t.Job, true
	}
	return ParseJob(s)
}

func jobFrom(m []string) Job   { return Job{m[1], number(m[2])} }
func taskFrom(m []string) Task { return Task{jobFrom(m), m[3], number(m[4])} }

// number cannot fail: the patterns admit only digits, and not too many.
func number(digits string) int {
	n, _ := strconv.Atoi(digits)
	return n
}
