// Package logfile keeps an attempt's stdout and stderr in files that together stay under a limit.
//
// A stream's file only grows, so an offset in it is an offset in the stream. Past the limit, the
// middle of the larger stream becomes a hole. A third file records each stream's cut before the
// hole is made, so neither a concurrent reader nor a killed writer can pass zeros off as output.
// Nothing is flushed: logs survive any process, but not the host.
package logfile

import (
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"
)

// CutsFile is the name of the file that records the cuts of both streams.
const CutsFile = "cuts"

// StreamFiles holds the names of the streams' files, by stream number.
var StreamFiles = [2]string{"stdout", "stderr"}

// Cut is the part of a stream that is gone, from Start up to End.
type Cut struct{ Start, End int64 }

// Len is the number of bytes that are gone.
func (c Cut) Len() int64 { return c.End - c.Start }

const cutRecordSize = 16

// Writer appends to both streams of an attempt. It is for one goroutine.
type Writer struct {
	streams [2]stream
	cuts    *os.File
	limit   int64
}

type stream struct {
	file *os.File
	size int64
	cut  Cut
}

func (s *stream) kept() int64 { return s.size - s.cut.Len() }

// NewWriter returns a writer to empty files, which keeps at most limit bytes of the two streams.
func NewWriter(stdout, stderr, cuts *os.File, limit int64) *Writer {
	return &Writer{streams: [2]stream{{file: stdout}, {file: stderr}}, cuts: cuts, limit: limit}
}

// Append adds data to a stream.
func (w *Writer) Append(number int, data []byte) error {
	s := &w.streams[number]
	n, err := s.file.Write(data)
	s.size += int64(n)
	for err == nil && w.excess() > 0 {
		err = w.cutLarger()
	}
	return err
}

func (w *Writer) excess() int64 { return w.streams[0].kept() + w.streams[1].kept() - w.limit }

// cutLarger leaves the stream a head of a quarter of the limit, and nearly as long a tail at least.
func (w *Writer) cutLarger() error {
	number := 0
	if w.streams[1].kept() > w.streams[0].kept() {
		number = 1
	}
	s := &w.streams[number]
	if s.cut.Len() == 0 {
		s.cut = Cut{w.limit / 4, w.limit / 4}
	}
	slack := w.limit / 64 // so that most writes need no cut
	s.cut.End += min(w.excess(), s.kept()-w.limit/2) + slack

	var record [cutRecordSize]byte
	binary.LittleEndian.PutUint64(record[:], uint64(s.cut.Start))
	binary.LittleEndian.PutUint64(record[8:], uint64(s.cut.End))
	if _, err := w.cuts.WriteAt(record[:], int64(number)*cutRecordSize); err != nil {
		return err
	}
	return unix.Fallocate(int(s.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, s.cut.Start, s.cut.Len())
}
