package fetch

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"
)

var errNoMore = errors.New("no more")

// cramped takes whole writes until it is full.
type cramped struct {
	taken []byte
	room  int
}

func (c *cramped) Write(p []byte) (int, error) {
	if len(c.taken)+len(p) > c.room {
		return 0, errNoMore
	}
	c.taken = append(c.taken, p...)
	return len(p), nil
}

func TestTheDigestCoversEachByteOnceHoweverItIsRead(t *testing.T) {
	all := make([]byte, 3*blocksWaiting*hashBlock)
	_, _ = rand.NewChaCha8([32]byte{}).Read(all)
	sizes := rapid.SampledFrom([]int{0, 1, hashBlock - 1, hashBlock, hashBlock + 1, 2*hashBlock + 7, len(all)})
	rapid.Check(t, func(t *rapid.T) {
		data := all[:sizes.Draw(t, "size")]
		in := newDigester(iotest.DataErrReader(iotest.HalfReader(bytes.NewReader(data))))
		head, _ := io.ReadAll(io.LimitReader(in, int64(min(sizes.Draw(t, "read first"), 3*hashBlock))))
		rest, out := data[len(head):], &cramped{room: sizes.Draw(t, "room")}
		n, err := in.WriteTo(out)
		if fits := len(rest) <= out.room; fits != (err == nil) || fits != (int(n) == len(rest)) || !bytes.Equal(out.taken, rest[:n]) {
			t.Fatalf("%d of %d bytes were written: %v", n, len(rest), err)
		}
		_, _ = io.Copy(io.Discard, in)
		if got, want := in.finish(), fmt.Sprintf("sha256:%x", sha256.Sum256(data)); got != want || int(in.size) != len(data) {
			t.Fatalf("%d bytes have the digest %s, not %s", in.size, got, want)
		}
	})
}

func TestABodysErrorEndsItsCopy(t *testing.T) {
	in := newDigester(io.MultiReader(bytes.NewReader(make([]byte, hashBlock+1)), iotest.ErrReader(errNoMore)))
	if _, err := io.Copy(io.Discard, in); !errors.Is(err, errNoMore) || in.finish() != "" {
		t.Errorf("the copy ended with %v, and the digest %q", err, in.finish())
	}
}
