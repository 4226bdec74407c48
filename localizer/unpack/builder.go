package unpack

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/bobbin-run/bobbin/api/tree"
)

// entry is a member of an archive, in any format.
type entry struct {
	name     string
	kind     kind
	modified time.Time
	target   string // of a link

	// A regular file has either data, which must be read before the next entry, or content, which
	// can be taken later and from any goroutine.
	data    io.Reader
	content content
	size    int64 // negative if unknown
	sparse  bool
}

// builder turns a series of entries into a tree, with the result of writing them in order.
type builder struct {
	*run
	top   *top
	queue *queue
	dirs  directories
	// linked hashes the targets of hard links, whose data has gone by.
	linked  *scanner
	entries int
	matched bool
	// deferred is the size of the entries with content since the queue was last flushed for them.
	deferred int64
}

func newBuilder(u *run, t *top) *builder {
	b := &builder{run: u, top: t, queue: newQueue(u), linked: newScanner(u.ctx, nil)}
	root := &directory{folder: t.folder, path: "."}
	b.dirs = directories{builder: b, root: root, last: root, sweepAt: sweepStep}
	return b
}

func tooLong(name string) error {
	return badSource("%s in the archive is longer than the limit of %d bytes for a path", shown(name), tree.MaxPath)
}

// cleanPath makes a name relative, as tar and unzip do with an absolute one.
func cleanPath(name string) (string, error) {
	if strings.Contains(name, "..") && slices.Contains(strings.Split(name, "/"), "..") {
		return "", badSource("unsafe archive: the path %s contains \"..\"", shown(name))
	}
	if strings.ContainsRune(name, 0) {
		return "", badSource("unsafe archive: the path %s contains a NUL", shown(name))
	}
	clean := path.Clean(strings.TrimLeft(name, "/"))
	if len(clean) > tree.MaxPath {
		return "", tooLong(clean)
	}
	// A name can be a small part of a huge header, which must not be kept with it.
	return strings.Clone(clean), nil
}

func (b *builder) countEntry() error {
	if b.entries++; b.entries > b.maxEntries {
		return b.tooManyEntries()
	}
	return context.Cause(b.ctx)
}

func (b *builder) tooManyEntries() error {
	return badSource("the archive has more than the limit of %d entries: split it into several", b.maxEntries)
}

func (b *builder) wanted(name string) bool { return b.Pattern == nil || b.Pattern.MatchString(name) }

func (b *builder) add(e entry) (err error) {
	if err := b.countEntry(); err != nil {
		return err
	}
	if e.name, err = cleanPath(e.name); err != nil || e.kind == kindSpecial {
		return err
	}
	if e.name == "." {
		return b.addTop(e)
	}
	if !b.wanted(e.name) {
		return nil
	}
	b.matched = true
	if err := b.dirs.sweep(); err != nil {
		return err
	}
	parent, name := path.Split(e.name)
	dir, err := b.dirs.find(b.dirs.root, parent, &walk{entry: e.name, create: true})
	if err != nil {
		return err
	}
	b.dirs.last = dir
	if e.kind == kindDirectory {
		if dir, err = b.dirs.declare(dir, name); err == nil {
			dir.modified, b.dirs.last = e.modified, dir
		}
		return err
	}
	if err := b.dirs.vacate(dir, name); err != nil {
		return err
	}
	if err := b.room.take(entryCost); err != nil {
		return err
	}
	switch e.kind {
	case kindSymlink:
		return b.addSymlink(dir, name, e)
	case kindHardLink:
		return b.addHardLink(dir.at(name), e)
	}
	return b.addFile(dir, name, e)
}

func (b *builder) addTop(e entry) error {
	if e.kind != kindDirectory {
		return badSource("the archive has a file with no name: pack it again")
	}
	if b.top.parent != nil {
		b.dirs.root.modified = e.modified
	}
	return nil
}

func (b *builder) addFile(dir *directory, name string, e entry) error {
	if b.Executable {
		e.kind = kindExecutable
	}
	enqueue := func(c content) {
		b.dirs.enqueue(dir, name, func() error { return b.writeFile(dir.at(name), e, c) })
	}
	switch {
	case e.content != nil:
		enqueue(e.content)
		if b.deferred += min(e.size, bufferSize); b.deferred >= bufferSize {
			b.deferred = 0
			b.queue.flush()
		}
		return nil
	case e.size < 0 || e.size > bufferSize:
		b.queue.flush() // so that nothing waits behind a long file
		return b.queue.stream(e.data, func(c content) {
			enqueue(c)
			b.queue.flush()
		})
	}
	data, err := b.queue.space(int(e.size))
	if err != nil {
		return err
	}
	if _, err := io.ReadFull(e.data, data); err != nil {
		return err
	}
	enqueue(func(emit func([]byte) error) error { return emit(data) })
	return nil
}

func (b *builder) addSymlink(dir *directory, name string, e entry) error {
	if e.target == "" || len(e.target) > tree.MaxPath || strings.ContainsRune(e.target, 0) {
		return badSource("the link %s in the archive has no valid target: pack it again", shown(e.name))
	}
	const inInode = 59 // the longest target that ext4 keeps without a block
	if len(e.target) > inInode {
		if err := b.room.take(blockSize); err != nil {
			return err
		}
	}
	at, target, modified := dir.at(name), strings.Clone(e.target), e.modified
	b.dirs.enqueue(dir, name, func() error {
		b.tally.add(kindSymlink, at.path, xxh3.HashString(target), 0)
		return b.claim(at, func() error { return at.folder.symlink(name, target, modified) })
	})
	return nil
}

func (b *builder) addHardLink(at place, e entry) error {
	from, found, err := b.findLinked(e)
	if err != nil || from.path == at.path { // tar links a file to itself if it was named twice
		return err
	}
	if err := b.claim(at, func() error { return at.folder.link(at.name, from.folder, from.name) }); err != nil {
		return err
	}
	// Small files are cheaper to read again than to remember.
	if found.links = 1; found.size > bufferSize && found.inode != 0 {
		found.links = 2
	}
	var content uint64
	if !b.tally.stale.Load() {
		content, err = b.linked.content(from, found)
	}
	b.tally.add(found.kind, at.path, content, 0)
	return err
}

// findLinked finds the target of a hard link.
func (b *builder) findLinked(e entry) (from place, found status, err error) {
	target, err := cleanPath(e.target)
	if err != nil {
		return from, found, err
	}
	if !b.wanted(target) {
		return from, found, badSource("%s is a hard link to %s, which the pattern leaves out: make it match both",
			shown(e.name), shown(target))
	}
	parent, name := path.Split(target)
	dir, err := b.dirs.find(b.dirs.root, parent, &walk{entry: e.name})
	if err == nil {
		err = b.dirs.await(dir, name)
	}
	if err == nil {
		from = dir.at(name)
		found, err = dir.lstat(name)
		err = readError(from.path, err)
	}
	if errors.Is(err, errMissing) || errors.Is(err, fs.ErrNotExist) || found.kind == kindDirectory {
		err = badSource("%s is a hard link to %s, which is not an earlier file of the archive: pack it again",
			shown(e.name), shown(target))
	}
	return from, found, err
}

// complete waits for the writers, and gives the directories their modes and times.
func (b *builder) complete() error {
	if err := b.queue.wait(); err != nil {
		return err
	}
	if b.Pattern != nil && !b.matched {
		return badSource("the pattern %s matches nothing in the archive: it is tried on paths such as \"dir/file\"",
			shown(b.Pattern.String()))
	}
	if err := b.dirs.closeIdle(b.dirs.root, nil); err != nil {
		return err
	}
	if !b.tally.stale.Load() || b.top.hadContents {
		return nil
	}
	b.tally = tally{}
	return newScanner(b.ctx, &b.tally).addDirectory(b.top.folder, ".")
}
