package fetch

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/bobbin-run/bobbin/api/tree"
)

// Objects up to this size are fetched ahead, into memory.
const smallObject = 2 << 20

// listing is the objects under a prefix at one moment.
type listing struct {
	objects map[string]listed
	// sum does not depend on order, so it can follow a bucket's history one change at a time.
	sum [sha256.Size]byte
}

// apply adds, replaces or deletes an object.
func (l *listing) apply(change listed) {
	toggle := func(o listed) {
		sum := sha256.Sum256(fmt.Appendf(nil, "%q %s %d", o.Key, strings.Trim(o.ETag, `"`), o.Size))
		subtle.XORBytes(l.sum[:], l.sum[:], sum[:])
	}
	if old, ok := l.objects[change.Key]; ok {
		toggle(old)
		delete(l.objects, change.Key)
	}
	if change.XMLName.Local != "DeleteMarker" {
		toggle(change)
		l.objects[change.Key] = change
	}
}

// digest needs no download, and is the same whatever a pattern leaves out.
func (l *listing) digest() string { return fmt.Sprintf("tree:%x", l.sum) }

func (f *fetch) getPrefix(ctx context.Context, b *bucket) error {
	if err := f.refuseSha256(); err != nil {
		return err
	}
	f.meter.note("listing")
	l := &listing{objects: map[string]listed{}}
	err := b.list(ctx, f.source.Path, false, func(o listed) error {
		l.apply(o)
		return withinLimit(len(l.objects))
	})
	if err != nil {
		return err
	}
	if f.Pin != nil && l.digest() != f.Pin.GetDigest() {
		if l, err = f.replayHistory(ctx, b); err != nil {
			return err
		}
	}
	if len(l.objects) == 0 {
		return gone{badSource("there are no objects under this prefix")}
	}
	if f.foundVersion(fmt.Sprintf("%d objects, %x", len(l.objects), l.sum[:16])) {
		return nil
	}
	f.result.Digest = l.digest()
	wanted, total, err := f.choose(l)
	if err != nil {
		return err
	}
	f.meter.start(total)
	return f.landTar(ctx, f.options, func(ctx context.Context, w io.Writer) error { return b.packObjects(ctx, w, wanted) })
}

func withinLimit(objects int) error {
	if objects > tree.MaxEntries {
		return badSource("it has more than the limit of %d objects", tree.MaxEntries)
	}
	return nil
}

// replayHistory finds the moment at which a versioned bucket held what the job has pinned.
func (f *fetch) replayHistory(ctx context.Context, b *bucket) (*listing, error) {
	var history []listed
	err := b.list(ctx, f.source.Path, true, func(change listed) error {
		history = append(history, change)
		return withinLimit(len(history))
	})
	if err != nil {
		return nil, errSourceChanged
	}
	// S3 lists each key's newest version first.
	slices.Reverse(history)
	slices.SortStableFunc(history, func(a, b listed) int { return a.LastModified.Compare(b.LastModified) })
	l := &listing{objects: map[string]listed{}}
	for _, change := range history {
		if l.apply(change); l.digest() == f.Pin.GetDigest() {
			return l, nil
		}
	}
	return nil, errSourceChanged
}

// choose returns the objects that the pattern keeps, in order, if they can all be files.
func (f *fetch) choose(l *listing) (wanted []listed, total int64, err error) {
	prefix := f.source.Path
	for _, key := range slices.Sorted(maps.Keys(l.objects)) {
		o, name := l.objects[key], strings.TrimSuffix(key[len(prefix):], "/")
		if key == prefix || (f.options.Pattern != nil && !f.options.Pattern.MatchString(name)) {
			continue
		}
		if path.Clean("/"+name) != "/"+name || name == "" || (strings.HasSuffix(key, "/") && o.Size > 0) {
			return nil, 0, badSource("object %q has no name that a file could have: leave it out with a pattern", key)
		}
		for dir := path.Dir(key[len(prefix):]); dir != "."; dir = path.Dir(dir) {
			if _, both := l.objects[prefix+dir]; both && (f.options.Pattern == nil || f.options.Pattern.MatchString(dir)) {
				return nil, 0, badSource("%q is both an object and a folder: leave one out with a pattern", prefix+dir)
			}
		}
		wanted, total = append(wanted, o), total+o.Size
	}
	return wanted, total, nil
}

// packObjects writes objects as a tar, while the next small ones are on their way.
func (b *bucket) packObjects(ctx context.Context, w io.Writer, objects []listed) error {
	group, ctx := errgroup.WithContext(ctx)
	ahead := make([]chan []byte, min(objectsAtOnce, len(objects)))
	fetchAhead := func(i int) {
		ready := make(chan []byte, 1)
		ahead[i%len(ahead)] = ready
		group.Go(func() error {
			var data bytes.Buffer
			if o := objects[i]; 0 < o.Size && o.Size <= smallObject {
				data.Grow(int(o.Size) + bytes.MinRead)
				if err := b.copyObject(ctx, &data, o, nil); err != nil {
					return err
				}
			}
			ready <- data.Bytes()
			return nil
		})
	}
	group.Go(func() error {
		out, buffer := tar.NewWriter(w), make([]byte, copyBuffer)
		for i := range ahead {
			fetchAhead(i)
		}
		for i, o := range objects {
			select {
			case data := <-ahead[i%len(ahead)]:
				if next := i + len(ahead); next < len(objects) {
					fetchAhead(next)
				}
				if err := b.packObject(ctx, out, o, data, buffer); err != nil {
					return err
				}
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		return out.Close()
	})
	return group.Wait()
}

// packObject writes one entry. A small object's data has been fetched already.
func (b *bucket) packObject(ctx context.Context, out *tar.Writer, o listed, data, buffer []byte) error {
	header := &tar.Header{Typeflag: tar.TypeReg, Name: o.Key[len(b.source.Path):], Size: o.Size, Mode: 0o644, ModTime: o.LastModified}
	if strings.HasSuffix(o.Key, "/") {
		header.Typeflag, header.Mode = tar.TypeDir, 0o755
	}
	if err := writeEntry(out, header, bytes.NewReader(data), buffer); err != nil || o.Size <= smallObject {
		return err
	}
	return b.copyObject(ctx, out, o, buffer)
}

// copyObject copies an object if it is still the one that was listed.
func (b *bucket) copyObject(ctx context.Context, w io.Writer, want listed, buffer []byte) error {
	o, err := b.openObject(ctx, want.Key, want.Version, nil)
	if _, deleted := errors.AsType[gone](err); deleted {
		return errChangedMeanwhile
	} else if err != nil {
		return fmt.Errorf("object %q: %w", want.Key, err)
	}
	if o.first.ContentLength < 0 {
		o.first.ContentLength = want.Size
	}
	body := o.read(ctx)
	defer body.Close()
	if strings.Trim(o.validator, `"`) != strings.Trim(want.ETag, `"`) || o.first.ContentLength != want.Size {
		return errChangedMeanwhile
	}
	_, err = io.CopyBuffer(w, body, buffer)
	return err
}
