// Command bobbin-shim is the runtime that containerd calls, by its absolute path.
// It needs bobbin-shimd in the same directory.
package main

import (
	"os"

	"github.com/bobbin-run/bobbin/container/shim"
)

func main() {
	reply, err := shim.Answer(os.Args[1:])
	if err == nil {
		_, err = os.Stdout.Write(reply)
	}
	if err != nil {
		os.Stderr.WriteString("bobbin-shim: " + err.Error() + "\n")
		os.Exit(1)
	}
}
