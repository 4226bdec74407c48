// Package config finds the programs' settings: the daemons' flags, the client's file, and one another.
// It writes nothing.
package config

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v4"
)

const fileFlag = "config-file"

// Bind fills each flag that was not given from BOBBIN_<FLAG_NAME>, or else from the YAML file that the
// flag "config-file" names. Call it after parsing. A flag that it fills counts as changed.
func Bind(flags *pflag.FlagSet) error {
	var errs []error
	flags.VisitAll(func(flag *pflag.Flag) {
		variable := "BOBBIN_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if value := os.Getenv(variable); value != "" && !flag.Changed {
			if err := flags.Set(flag.Name, value); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", variable, err))
			}
		}
	})
	if file := flags.Lookup(fileFlag); file != nil && file.Value.String() != "" {
		errs = append(errs, bindFile(flags, file.Value.String()))
	}
	return errors.Join(errs...)
}

func bindFile(flags *pflag.FlagSet, path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var settings map[string]yaml.Node
	if err := yaml.Unmarshal(text, &settings); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	for key, value := range settings {
		flag := flags.Lookup(strings.ReplaceAll(key, "_", "-"))
		if flag == nil || flag.Name == fileFlag {
			return fmt.Errorf("%s:%d: unknown key %q: the keys are the flags that --help lists", path, value.Line, key)
		}
		if flag.Changed || value.ShortTag() == "!!null" {
			continue
		}
		if err := fill(flag, &value); err != nil {
			return fmt.Errorf("%s:%d: %s: %w", path, value.Line, key, err)
		}
		flag.Changed = true
	}
	return nil
}

func fill(flag *pflag.Flag, value *yaml.Node) error {
	if value.Kind == yaml.AliasNode {
		value = value.Alias
	}
	if value.Kind == yaml.ScalarNode {
		return flag.Value.Set(value.Value)
	}
	slice, takesList := flag.Value.(pflag.SliceValue)
	if !takesList {
		return errors.New("write a single value")
	}
	var list []string
	if err := value.Decode(&list); err != nil {
		return errors.New("write a list of single values")
	}
	return slice.Replace(list)
}
