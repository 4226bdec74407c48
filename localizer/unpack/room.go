package unpack

import "sync"

const (
	// blockSize is the default of ext4, XFS and Btrfs.
	blockSize = 4096
	// entryCost stands for an inode and a name in a directory.
	entryCost = 512
	// Room is asked for an eighth more than the need, within these bounds.
	leastPadding, mostPadding = 64 << 10, 256 << 20
)

// room counts disk use, and keeps it within what Options.Room has granted.
type room struct {
	ask      func(total int64) error
	expected int64

	mu            sync.Mutex
	used, granted int64
	refusal       error
}

func wholeBlocks(bytes int64) int64 { return (bytes + blockSize - 1) &^ (blockSize - 1) }

// take must succeed before bytes more are used.
func (r *room) take(bytes int64) error {
	if r.ask == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.used += bytes; r.used <= r.granted || r.refusal != nil {
		return r.refusal
	}
	r.granted = r.used + min(max(r.used/8, r.expected-r.used, leastPadding), mostPadding)
	if r.ask(r.granted) != nil {
		r.granted, r.refusal = r.used, r.ask(r.used)
	}
	return r.refusal
}
