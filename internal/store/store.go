// Package store keeps a daemon's records in one bbolt file. A commit that has returned survives any crash.
package store

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/bbolt"
	bbolterrors "go.etcd.io/bbolt/errors"
	"google.golang.org/protobuf/proto"

	"github.com/bobbin-run/bobbin/statemachine"
)

// Format is the version of the keys and records in a store.
const Format = 1

const lockPatience = 2 * time.Second

var (
	bucket    = []byte("records")
	formatKey = []byte("format")
)

// Store is an open file of records.
type Store struct {
	db   *bbolt.DB
	path string
	// reserved is set while space is set aside, and stalled while a commit waits for room.
	reserved, stalled atomic.Bool
}

// Open opens or creates a store, which only one process may have open.
func Open(path string) (*Store, error) {
	s := &Store{path: path}
	err := check(path)
	if err == nil {
		s.db, err = bbolt.Open(path, 0o600, &bbolt.Options{
			Timeout:        lockPatience,
			NoFreelistSync: true,
			FreelistType:   bbolt.FreelistMapType,
			// Address space only. Growing the map would make a commit wait for every open reader.
			InitialMmapSize: 1 << 30,
		})
	}
	if errors.Is(err, bbolterrors.ErrTimeout) {
		return nil, fmt.Errorf("%s is in use by another process: stop it, or choose another --dir", path)
	}
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	// With a large map, bbolt would otherwise grow even an empty file by 16 MiB.
	s.db.AllocSize = 1 << 20
	if err := s.checkFormat(); err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", path, err), s.db.Close())
	}
	s.reserve()
	return s, nil
}

// checkFormat writes only to a new store, so that an old one opens on a full disk.
func (s *Store) checkFormat() error {
	var fresh bool
	err := s.db.View(func(tx *bbolt.Tx) error {
		var text []byte
		if b := tx.Bucket(bucket); b != nil {
			text = b.Get(formatKey)
		} else if first, _ := tx.Cursor().First(); first == nil {
			fresh = true
			return nil
		}
		if found, _ := strconv.Atoi(string(text)); found > Format {
			return fmt.Errorf("it has format %d and this program reads format %d: upgrade Bobbin", found, Format)
		} else if found < 1 {
			return fmt.Errorf("%w (it names no format)", ErrDamaged)
		}
		return nil
	})
	if !fresh {
		return err
	}
	return s.db.Update(func(tx *bbolt.Tx) error {
		b, err := tx.CreateBucket(bucket)
		if err != nil {
			return err
		}
		return b.Put(formatKey, []byte(strconv.Itoa(Format)))
	})
}

// Snapshot passes on the file as it is at one moment. Commits go on meanwhile.
func (s *Store) Snapshot(take func(size int64, content io.WriterTo) error) error {
	return s.db.View(func(tx *bbolt.Tx) error { return take(tx.Size(), tx) })
}

// Close closes the file.
func (s *Store) Close() error { return s.db.Close() }

// Commit applies records in order, all or none.
func (s *Store) Commit(records []statemachine.Record) error {
	return s.withReserve(func() error { return s.commit(records) })
}

func (s *Store) commit(records []statemachine.Record) error {
	return s.db.Update(func(tx *bbolt.Tx) error {
		b := tx.Bucket(bucket)
		for _, record := range records {
			if err := apply(b, record); err != nil {
				return fmt.Errorf("%s: %w", record.Key, err)
			}
		}
		return nil
	})
}

func apply(b *bbolt.Bucket, record statemachine.Record) error {
	key := []byte(record.Key)
	if record.Value != nil {
		value, err := proto.Marshal(record.Value)
		if err != nil {
			return err
		}
		return b.Put(key, value)
	}
	if !strings.HasSuffix(record.Key, "/") {
		return b.Delete(key)
	}
	// Deleting under a cursor skips keys, so collect them first.
	var keys [][]byte
	cursor := b.Cursor()
	for k, _ := cursor.Seek(key); bytes.HasPrefix(k, key); k, _ = cursor.Next() {
		keys = append(keys, k)
	}
	for _, k := range keys {
		if err := b.Delete(k); err != nil {
			return err
		}
	}
	return nil
}

// Get reads one record, and reports whether it exists.
func (s *Store) Get(key string, into proto.Message) (found bool, err error) {
	err = s.db.View(func(tx *bbolt.Tx) error {
		k, value := tx.Bucket(bucket).Cursor().Seek([]byte(key))
		if found = string(k) == key; !found {
			return nil
		}
		return decode(k, value, into)
	})
	return found, err
}

// Scan visits the records under a prefix, in order, from the key `from` on, until visit returns false.
func Scan[M any, P interface {
	*M
	proto.Message
}](s *Store, prefix, from string, visit func(key string, record P) bool) error {
	return s.db.View(func(tx *bbolt.Tx) error {
		cursor := tx.Bucket(bucket).Cursor()
		for k, value := cursor.Seek([]byte(max(prefix, from))); bytes.HasPrefix(k, []byte(prefix)); k, value = cursor.Next() {
			record := P(new(M))
			if err := decode(k, value, record); err != nil {
				return err
			}
			if !visit(string(k), record) {
				break
			}
		}
		return nil
	})
}

// All returns the records under a prefix, in order.
func All[M any, P interface {
	*M
	proto.Message
}](s *Store, prefix string) (records []P, err error) {
	err = Scan(s, prefix, "", func(_ string, record P) bool {
		records = append(records, record)
		return true
	})
	return records, err
}

func decode(key, value []byte, into proto.Message) error {
	if err := proto.Unmarshal(value, into); err != nil {
		return fmt.Errorf("record %s is damaged: %w", key, err)
	}
	return nil
}
