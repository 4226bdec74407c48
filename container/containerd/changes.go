package containerd

import (
	"maps"
	"slices"
	"sync"

	"github.com/fsnotify/fsnotify"
)

// changes tells readers when the executor has written to a file. It only saves them waiting: each
// also has a slower way to find out. All share one inotify instance, as a user gets only 128.
type changes struct {
	watcher *fsnotify.Watcher

	mu      sync.Mutex
	readers map[string]map[chan struct{}]bool
}

func newChanges() (*changes, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	c := &changes{watcher: watcher, readers: map[string]map[chan struct{}]bool{}}
	go func() {
		for event := range watcher.Events {
			c.announce(event.Name)
		}
	}()
	go func() {
		for range watcher.Errors {
			continue // a lost event is only a delay
		}
	}()
	return c, nil
}

func (c *changes) close() error { return c.watcher.Close() }

func (c *changes) announce(path string) {
	c.mu.Lock()
	readers := slices.Collect(maps.Keys(c.readers[path]))
	c.mu.Unlock()
	for _, reader := range readers {
		select {
		case reader <- struct{}{}:
		default:
		}
	}
}

// watch returns a channel that receives after any of the files has changed.
func (c *changes) watch(paths ...string) (changed <-chan struct{}, stop func()) {
	reader := make(chan struct{}, 1)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, path := range paths {
		if c.readers[path] == nil {
			c.readers[path] = map[chan struct{}]bool{}
			_ = c.watcher.Add(path)
		}
		c.readers[path][reader] = true
	}
	return reader, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, path := range paths {
			if delete(c.readers[path], reader); len(c.readers[path]) == 0 {
				delete(c.readers, path)
				_ = c.watcher.Remove(path)
			}
		}
	}
}
