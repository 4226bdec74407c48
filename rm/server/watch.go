package server

import (
	"context"
	"slices"
	"sync"

	"github.com/bobbin-run/bobbin/api/id"
	v1 "github.com/bobbin-run/bobbin/api/v1"
	"github.com/bobbin-run/bobbin/api/v1/v1connect"
	"github.com/bobbin-run/bobbin/rm/job"
	"github.com/bobbin-run/bobbin/rm/refusal"
)

const attemptsPerMessage = 500

// watchers wakes the calls that wait for a job to change.
type watchers struct {
	mutex sync.Mutex
	byJob map[string][]chan struct{}
}

func (w *watchers) subscribe(job string) (changed chan struct{}, unsubscribe func()) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.byJob == nil {
		w.byJob = map[string][]chan struct{}{}
	}
	changed = make(chan struct{}, 1)
	w.byJob[job] = append(w.byJob[job], changed)
	return changed, func() {
		w.mutex.Lock()
		defer w.mutex.Unlock()
		if w.byJob[job] = slices.DeleteFunc(w.byJob[job], func(c chan struct{}) bool { return c == changed }); len(w.byJob[job]) == 0 {
			delete(w.byJob, job)
		}
	}
}

func (w *watchers) wake(job string) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for _, changed := range w.byJob[job] {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
}

// follow calls look now and after each change of a job, until look is done.
func (s *jobs) follow(ctx context.Context, name id.Job, look func() (done bool, err error)) error {
	changed, unsubscribe := s.watchers.subscribe(name.String())
	defer unsubscribe()
	for {
		if done, err := look(); done || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-changed:
		}
	}
}

// await returns the job once reached is true of it, or as it is when ctx ends.
func (s *jobs) await(ctx context.Context, r ref, reached func(*v1.Job) bool) (*v1.Job, error) {
	view := r.record.Job
	err := s.follow(ctx, r.Job, func() (bool, error) {
		views, err := s.views(view)
		if err != nil {
			return false, err
		} else if len(views) == 0 {
			return false, refusal.NotFoundf("job %d was deleted", r.Number)
		}
		view = views[0]
		return reached(view), nil
	})
	return view, err
}

func decided(view *v1.Job) bool { return view.Outcome != v1.Job_STATE_UNSPECIFIED }

// changes passes on a job's changes after a revision, a page at a time, until visit is done.
func (s *jobs) changes(ctx context.Context, name id.Job, after int64, visit func(page *v1.WatchJobResponse, more bool) (done bool, err error)) error {
	return s.follow(ctx, name, func() (done bool, err error) {
		for more := true; more && !done && err == nil; {
			page := &v1.WatchJobResponse{}
			err = s.read(name, func(j *job.Job) {
				page.Job = j.View()
				page.Attempts, page.Revision, more = j.Changes(after, attemptsPerMessage)
			})
			if after = page.Revision; err == nil {
				done, err = visit(page, more)
			}
		}
		return done, err
	})
}

func (s jobService) WaitJob(ctx context.Context, request *v1.WaitJobRequest) (*v1.WaitJobResponse, error) {
	r, err := s.jobs.resolve(ctx, request.Job)
	if err != nil {
		return nil, err
	}
	view, err := s.jobs.await(ctx, r, decided)
	return &v1.WaitJobResponse{Job: view}, err
}

func (s jobService) WatchJob(ctx context.Context, request *v1.WatchJobRequest, stream v1connect.JobServiceWatchJobServerStream) error {
	r, err := s.jobs.resolve(ctx, request.Job)
	if err != nil {
		return err
	}
	return s.jobs.changes(ctx, r.Job, request.AfterRevision, func(page *v1.WatchJobResponse, more bool) (bool, error) {
		return decided(page.Job) && !more, stream.Send(page)
	})
}
