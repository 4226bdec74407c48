package blob

import (
	"io"
	"os"
	"sync"
	"syscall"

	"github.com/bobbin-run/bobbin/api/units"
	"github.com/bobbin-run/bobbin/rm/refusal"
)

// The last of the disk is kept for the manager's records, which it cannot run without.
const (
	maxReserve   = 1 << 30
	reserveShare = 20
	checkEvery   = 16 << 20
)

// usage counts the bytes of each user's uploads, finished or not.
type usage struct {
	mutex  sync.Mutex
	byUser map[string]int64
}

// add reports the new total. The first call for a user measures their directory.
func (u *usage) add(user, dir string, bytes int64) int64 {
	u.mutex.Lock()
	defer u.mutex.Unlock()
	if _, known := u.byUser[user]; !known {
		// A directory that is not there yet holds nothing.
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if info, err := entry.Info(); err == nil {
				u.byUser[user] += charge(info.Size())
			}
		}
	}
	u.byUser[user] += bytes
	return u.byUser[user]
}

// fileOverhead makes many tiny uploads count for what they cost.
const fileOverhead = 4096

func charge(size int64) int64 { return size + fileOverhead }

// meter passes on a blob's bytes for as long as the quota and the disk allow.
type meter struct {
	store *Store
	shelf Shelf
	file  io.Writer
	// charged has been added to the owner's usage, and unchecked written since the disk was last looked at.
	charged, unchecked int64
}

func (m *meter) Write(p []byte) (int, error) {
	if err := m.take(int64(len(p))); err != nil {
		return 0, err
	}
	return m.file.Write(p)
}

func (m *meter) take(bytes int64) error {
	if m.shelf.Job == "" {
		m.charged += bytes
		if m.store.use(m.shelf.Owner, bytes) > m.store.quota {
			return refusal.Overloadedf("your uploads would pass their quota of %s: delete old jobs, whose uploads go a day after their last use, "+
				"or raise the manager's --upload-quota", units.FormatBytes(m.store.quota))
		}
	}
	if m.unchecked += bytes; m.unchecked < checkEvery {
		return nil
	}
	m.unchecked = 0
	return m.store.CheckRoom()
}

// ErrNearlyFull refuses what would use the last of the disk.
var ErrNearlyFull = refusal.Overloadedf("the manager's disk is nearly full: delete old jobs, or make room there")

// CheckRoom returns ErrNearlyFull if it is so.
func (s *Store) CheckRoom() error {
	var disk syscall.Statfs_t
	if err := syscall.Statfs(s.dir, &disk); err != nil {
		return err
	}
	if size := disk.Bsize; int64(disk.Bavail)*size < min(maxReserve, int64(disk.Blocks)*size/reserveShare) {
		return ErrNearlyFull
	}
	return nil
}

// refund takes back the charge for a blob that was not kept, or was there already.
func (m *meter) refund() {
	if m.charged > 0 {
		m.store.use(m.shelf.Owner, -m.charged)
		m.charged = 0
	}
}

func (s *Store) use(user string, bytes int64) int64 {
	return s.usage.add(user, s.path(Shelf{Owner: user}), bytes)
}
