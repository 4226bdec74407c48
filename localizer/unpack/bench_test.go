package unpack

import (
	"bytes"
	"fmt"
	"testing"
)

// BenchmarkSmallArchive shows the fixed cost of a call, which a task with many resources pays often.
func BenchmarkSmallArchive(b *testing.B) {
	sample := tempDir(b)
	shell(b, sample, "mkdir d; seq 100 | tee a d/b d/c", nil)
	for _, pack := range []string{"tar -c", "tar -cz", "tar -c --zstd", "tar -cJ", "tar -cj", "zip -qr -"} {
		b.Run(pack, func(b *testing.B) {
			data, dir := shell(b, sample, pack+" .", nil), tempDir(b)
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				_, err := Archive(b.Context(), bytes.NewReader(data), fmt.Sprint(dir, "/", i), Options{})
				check(b, err)
			}
		})
	}
}
