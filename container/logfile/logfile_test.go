package logfile

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	"pgregory.net/rapid"
)

func TestStreamsKeepHeadAndTailUnderTheLimit(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		var files []*os.File
		for _, name := range append(StreamFiles[:], CutsFile) {
			file, err := os.Create(filepath.Join(dir, name))
			must(t, err)
			defer os.Remove(file.Name())
			defer file.Close()
			files = append(files, file)
		}
		limit := rapid.Int64Range(1, 20_000).Draw(t, "limit")
		w := NewWriter(files[0], files[1], files[2], limit)
		var written [2][]byte
		for range rapid.IntRange(0, 20).Draw(t, "writes") {
			number := rapid.IntRange(0, 1).Draw(t, "stream")
			data := make([]byte, rapid.IntRange(1, 9000).Draw(t, "size"))
			for i := range data {
				data[i] = byte(1 + (len(written[number])+i)%251)
			}
			must(t, w.Append(number, data))
			written[number] = append(written[number], data...)
		}

		var kept int64
		total := int64(len(written[0]) + len(written[1]))
		for number, whole := range written {
			cut := checkStream(t, dir, number, whole)
			kept += int64(len(whole)) - cut.Len()
			if tail := int64(len(whole)) - cut.End; cut.Len() > 0 && (total <= limit || cut.Start != limit/4 || tail < limit/5-1) {
				t.Fatalf("stream %d of %d bytes has the cut %v", number, len(whole), cut)
			}
		}
		if kept > limit {
			t.Fatalf("kept %d bytes", kept)
		}
	})
}

// checkStream compares both ways of reading a stream with what was written.
func checkStream(t *rapid.T, dir string, number int, whole []byte) Cut {
	r, err := Open(dir, number)
	must(t, err)
	defer r.Close()
	kept, size, cut, err := r.Kept()
	must(t, err)
	atOnce, err := io.ReadAll(kept)
	must(t, err)

	var inPieces []byte
	buf := make([]byte, 1000)
	for offset := int64(0); offset < int64(len(whole)); {
		n, skip, err := r.Next(buf, offset)
		if err != nil || n == 0 && skip == 0 {
			t.Fatalf("stopped at %d: %v", offset, err)
		}
		inPieces = append(inPieces, buf[:n]...)
		offset += int64(n) + skip
	}
	want := append(bytes.Clone(whole[:cut.Start]), whole[cut.End:]...)
	if !bytes.Equal(atOnce, want) || !bytes.Equal(inPieces, want) || size != int64(len(want)) {
		t.Fatalf("stream %d with the cut %v does not read as written", number, cut)
	}
	return cut
}

func must(t *rapid.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
