package job

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/bobbin-run/bobbin/api/id"
	"github.com/bobbin-run/bobbin/api/jobfile"
	"github.com/bobbin-run/bobbin/api/source"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/statemachine"
)

// Keys of the store. The records under the last three hold a job's number.
const (
	// JobPrefix has the JobRecords, newest first.
	JobPrefix = "job/"
	// SpecPrefix has the JobSpecs.
	SpecPrefix = "spec/"
	// ActivePrefix has the jobs that have not ended.
	ActivePrefix = "active/"
	userPrefix   = "user-job/"
	keyPrefix    = "key/"
)

// MaxNumber is above every job's number.
const MaxNumber = 999_999_999_999_999

// newestFirst makes a later job sort earlier.
func newestFirst(number int) string { return fmt.Sprintf("%015d", MaxNumber-number) }

// Key is where a job's JobRecord is.
func Key(number int) string { return JobPrefix + newestFirst(number) }

// SpecKey is where a job's JobSpec is.
func SpecKey(number int) string { return SpecPrefix + newestFirst(number) }

// AttemptPrefix is where a job's AttemptRecords are.
func AttemptPrefix(number int) string { return "attempt/" + newestFirst(number) + "/" }

// ReleasePrefix is where the IDs of an open job's released tasks are.
func ReleasePrefix(number int) string { return "release/" + newestFirst(number) + "/" }

// OutlinePrefix is where an Outline is, by stage.
func OutlinePrefix(number int) string { return "outline/" + newestFirst(number) + "/" }

// PinPrefix is where a job's PinRecords are.
func PinPrefix(number int) string { return "pin/" + newestFirst(number) + "/" }

func requestPrefix(number int) string { return "request/" + newestFirst(number) + "/" }

// RequestKey is where the RequestRecord of the RequestContainers with a key is.
func RequestKey(number int, key string) string { return requestPrefix(number) + source.Key(key) }

// UserPrefix is where the numbers of a user's jobs are, newest first.
func UserPrefix(user string) string { return userPrefix + user + "/" }

// UserKey is one job's place under UserPrefix.
func UserKey(user string, number int) string { return UserPrefix(user) + newestFirst(number) }

// IdempotencyKey is where the number of the job with a user's key is.
func IdempotencyKey(user, key string) string { return keyPrefix + user + "/" + source.Key(key) }

func activeKey(number int) string { return ActivePrefix + fmt.Sprintf("%015d", number) }

// Deletion returns the records that remove an ended job from the store.
func Deletion(record *v1.JobRecord) []statemachine.Record {
	job, _ := id.ParseJob(record.Job.Id)
	var records []statemachine.Record
	for _, key := range []string{
		Key(job.Number), SpecKey(job.Number), AttemptPrefix(job.Number), PinPrefix(job.Number), requestPrefix(job.Number),
		ReleasePrefix(job.Number), OutlinePrefix(job.Number), UserKey(record.User.Name, job.Number), IdempotencyKey(record.User.Name, record.Key),
	} {
		records = append(records, statemachine.Record{Key: key})
	}
	return records
}

// Saved is all records of one job.
type Saved struct {
	Job      *v1.JobRecord
	Spec     *v1.JobSpec
	Attempts []*v1.AttemptRecord
	Pins     []*v1.PinRecord
	Released []*wrapperspb.StringValue
}

// Restore rebuilds a job.
func Restore(env *Env, saved Saved) *Job {
	j := &Job{
		env: env, record: saved.Job, summary: saved.Job.Job, spec: saved.Spec, renewed: env.Now,
		byName: map[string]*stage{}, pins: map[string]*v1.PinRecord{}, nodes: map[string]bool{}, faults: map[string]int{},
		given: map[string]bool{}, entrusted: map[entrustment]bool{}, byNode: map[string][]*attempt{},
	}
	j.id, _ = id.ParseJob(j.summary.Id)
	j.touch()
	j.addStages(jobfile.Stages(j.spec))
	for _, record := range saved.Pins {
		j.pins[record.Pin.SourceKey] = record
	}
	for _, released := range saved.Released {
		name, _ := id.ParseTask(released.Value)
		t := j.byName[name.Stage].task(name.Index)
		j.update(t, func() { t.released = true })
	}
	j.restoreAttempts(saved.Attempts)
	return j
}

func (j *Job) restoreAttempts(records []*v1.AttemptRecord) {
	// Keys sort attempt 10 before attempt 2.
	slices.SortStableFunc(records, func(a, b *v1.AttemptRecord) int { return cmp.Compare(len(a.Attempt.Id), len(b.Attempt.Id)) })
	for _, record := range records {
		name, _ := id.ParseAttempt(record.Attempt.Id)
		t := j.byName[name.Task.Stage].task(name.Task.Index)
		j.update(t, func() { j.adopt(t, record) })
	}
}

// journal collects what has changed, for the store and for watchers.
type journal struct {
	outputs            []Output
	unsaved, unblocked bool
	// unsavedAttempts are saved by the next Drain, and unhurried ones by the next tick.
	unsavedAttempts, unhurried []*attempt
	// revision grows with every change, also across restarts, since it is at least the time.
	revision, announced int64
	// changes are by revision. Up to half of them are superseded by later ones.
	changes    []change
	superseded int
}

func (j *Job) emit(output Output) { j.outputs = append(j.outputs, output) }

func (j *Job) send(node string, message *v1.ManagerMessage) { j.emit(Send{node, message}) }

func (j *Job) save(a *attempt) {
	j.touchAttempt(a)
	if !a.unsaved {
		a.unsaved = true
		j.unsavedAttempts = append(j.unsavedAttempts, a)
	}
}

func (j *Job) saveSpec() { j.emit(statemachine.Record{Key: SpecKey(j.id.Number), Value: j.spec}) }

func (j *Job) saveRelease(name id.Task) {
	j.emit(statemachine.Record{Key: ReleasePrefix(j.id.Number) + name.String(), Value: wrapperspb.String(name.String())})
}

func (j *Job) index() {
	number := wrapperspb.Int64(int64(j.id.Number))
	j.emit(statemachine.Record{Key: activeKey(j.id.Number), Value: number})
	j.emit(statemachine.Record{Key: UserKey(j.summary.User, j.id.Number), Value: number})
	if j.record.Key != "" {
		j.emit(statemachine.Record{Key: IdempotencyKey(j.summary.User, j.record.Key), Value: number})
	}
}

// Drain draws the consequences of the calls since the last one, and returns their outputs.
func (j *Job) Drain() []Output {
	j.advance()
	if j.unblocked {
		j.unblocked = false
		j.emit(Unblocked{})
	}
	for _, a := range j.unsavedAttempts {
		a.unsaved = false
		j.emit(statemachine.Record{Key: AttemptPrefix(j.id.Number) + a.Id, Value: proto.CloneOf(a.record)})
	}
	j.unsavedAttempts = nil
	if j.unsaved {
		j.unsaved = false
		record := proto.CloneOf(j.record)
		record.Job = j.View()
		j.emit(statemachine.Record{Key: Key(j.id.Number), Value: record})
	}
	if j.announced != j.revision {
		j.announced = j.revision
		j.emit(Changed{j.summary.Id})
	}
	outputs := j.outputs
	j.outputs = nil
	return outputs
}
