package sim

import (
	"time"

	"github.com/bobbin-run/bobbin/localizer"
	"github.com/bobbin-run/bobbin/nodemanager/app"
)

// disk holds one cache directory.
type disk struct {
	total, used int64
	problem     string
}

// entry is a directory of the cache: what its meta.json says, and what it really holds.
type entry struct {
	meta    localizer.Entry
	content string
	// user and job are whose rights it was fetched with.
	user, job string
	flushed   bool
	// damaged is when someone changed it, or zero.
	damaged time.Duration
}

func (h *host) dropEntry(id string) {
	if e := h.entries[id]; e != nil {
		h.disks[e.meta.Dir].used -= e.meta.DiskBytes
		delete(h.entries, id)
	}
}

// openDisks clears the staging directories away.
func (a *agent) openDisks() (found []localizer.Entry) {
	for _, d := range a.host.disks {
		d.used = 0
	}
	for _, id := range sortedKeys(a.host.entries) {
		meta := a.host.entries[id].meta
		meta.Origins = append([]localizer.Origin(nil), meta.Origins...)
		a.host.disks[meta.Dir].used += meta.DiskBytes
		found = append(found, meta)
	}
	return found
}

func (a *agent) measure(dir string) {
	d := a.host.disks[dir]
	a.measured[dir] = localizer.Measured{Dir: dir, Total: d.total, Free: d.total - d.used, Problem: d.problem}
	a.post(a.measured[dir])
}

// measureAll leaves out the disks that have not changed, to save steps.
func (a *agent) measureAll() {
	for _, dir := range a.host.cache.Dirs {
		if d, last := a.host.disks[dir], a.measured[dir]; last.Free != d.total-d.used || last.Problem != d.problem || last.Total == 0 {
			a.measure(dir)
		}
	}
}

func (a *agent) inOrder(change func()) {
	a.ordered = max(a.ordered, a.w.now+a.w.lag())
	a.later(a.ordered-a.w.now, change)
}

func (a *agent) performOnDisk(effect any) {
	h := a.host
	switch e := effect.(type) {
	case localizer.Inspect:
		a.later(a.w.lag(), func() {
			found := h.entries[e.Entry.ID]
			a.post(localizer.Inspected{Entry: e.Entry.ID, Intact: found != nil && found.damaged == 0 && e.Entry.Stamp != ""})
		})
	case localizer.Save:
		a.inOrder(func() {
			if found := h.entries[e.Entry.ID]; found != nil {
				found.meta = e.Entry
			}
		})
	case localizer.Remove:
		a.inOrder(func() {
			h.checkUnmounted(e.Entry.ID)
			h.dropEntry(e.Entry.ID)
			a.later(a.w.lag(), func() {
				a.measure(e.Entry.Dir)
				a.post(localizer.Removed{Dir: e.Entry.Dir, Bytes: e.Entry.DiskBytes})
			})
		})
	case localizer.RemoveJob:
		a.inOrder(func() { a.later(a.w.lag(), func() { a.removeJob(e) }) })
	case localizer.Flush:
		a.later(a.w.upTo(tick), func() {
			for _, id := range e.Entries {
				if found := h.entries[id]; found != nil {
					found.flushed = true
				}
			}
			a.post(localizer.Flushed{Dir: e.Dir, Entries: e.Entries})
		})
	}
}

func (a *agent) removeJob(order localizer.RemoveJob) {
	h := a.host
	for _, id := range sortedKeys(h.entries) {
		if h.entries[id].meta.Scope == order.Scope {
			h.checkUnmounted(id)
			h.dropEntry(id)
		}
	}
	for attempt := range h.outputs {
		if a.w.runs[attempt].Job == order.Scope.Job {
			delete(h.outputs, attempt)
		}
	}
	a.post(app.FilesRemoved{Job: order.Scope.Job})
}
