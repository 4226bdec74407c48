package backup

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"time"
)

func written(t *testing.T, name string) []byte {
	var file bytes.Buffer
	w, err := NewWriter(&file, time.Unix(1e9, 0))
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(w.Add(name, 5, strings.NewReader("hello")), w.Close()); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func read(file []byte) (seen string, err error) {
	made, err := Read(bytes.NewReader(file), func(name string, content io.Reader) error {
		text, err := io.ReadAll(content)
		seen += name + "=" + string(text)
		return err
	})
	return seen + made.UTC().Format(" 2006"), err
}

func TestNoDamageGivesWrongFiles(t *testing.T) {
	const want, padding = "a/b=hello 2001", 3 * 512
	whole := written(t, "a/b")
	if seen, err := read(whole); seen != want || err != nil {
		t.Fatalf("got %q and %v", seen, err)
	}
	for at := range whole {
		flipped := slices.Clone(whole)
		flipped[at] ^= 1
		if seen, err := read(flipped); err == nil && seen != want {
			t.Errorf("a flip at %d gave %q", at, seen)
		}
		if _, err := read(whole[:at]); err == nil && at < len(whole)-padding {
			t.Errorf("a cut at %d was accepted", at)
		}
	}
}

func TestRefusals(t *testing.T) {
	for want, file := range map[string][]byte{
		"upgrade Bobbin":    bytes.Replace(written(t, "a"), []byte(`"format":1`), []byte(`"format":2`), 1),
		"damaged":           written(t, "../outside"),
		"not the output of": []byte("text"),
	} {
		if seen, err := read(file); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(seen, "=") {
			t.Errorf("got %q and %v, want %q", seen, err, want)
		}
	}
}
