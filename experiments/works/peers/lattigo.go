// Bootstraps with Lattigo at ring degree 65536, with ten levels of 40 bits left.
// It writes a line of JSON once it has its keys, and one for each pair of rows that it reads.
package main

import (
	"encoding/json"
	"os"
	"time"

	"github.com/tuneinsight/lattigo/v6/circuits/ckks/bootstrapping"
	"github.com/tuneinsight/lattigo/v6/core/rlwe"
	"github.com/tuneinsight/lattigo/v6/schemes/ckks"
)

func panicIf(err error) {
	if err != nil {
		panic(err)
	}
}

func main() {
	start, bits := time.Now(), 16
	parameters, err := ckks.NewParametersFromLiteral(ckks.ParametersLiteral{
		LogN: bits, LogQ: []int{55, 40, 40, 40, 40, 40, 40, 40, 40, 40, 40}, LogP: []int{61, 61, 61}, LogDefaultScale: 40,
	})
	panicIf(err)
	literal := bootstrapping.ParametersLiteral{LogN: &bits, LogP: []int{61, 61, 61, 61, 61, 61}}
	circuit, err := bootstrapping.NewParametersFromLiteral(parameters, literal)
	panicIf(err)
	secret := rlwe.NewKeyGenerator(parameters).GenSecretKeyNew()
	keys, _, err := circuit.GenEvaluationKeys(secret)
	panicIf(err)
	server, err := bootstrapping.NewEvaluator(circuit, keys)
	panicIf(err)
	encoder := ckks.NewEncoder(parameters)
	encryptor, decryptor := rlwe.NewEncryptor(parameters, secret), rlwe.NewDecryptor(parameters, secret)

	input, output := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	panicIf(output.Encode(map[string]any{"Seconds": time.Since(start).Seconds(), "KeyBytes": keys.BinarySize()}))
	var rows [2][]float64
	for input.Decode(&rows) == nil {
		slots := make([]complex128, parameters.MaxSlots())
		for i := range slots {
			slots[i] = complex(rows[0][i], rows[1][i])
		}
		start = time.Now()
		plaintext := ckks.NewPlaintext(parameters, 0)
		panicIf(encoder.Encode(slots, plaintext))
		request, err := encryptor.EncryptNew(plaintext)
		panicIf(err)
		sent := time.Now()
		response, err := server.Bootstrap(request)
		panicIf(err)
		serving := time.Since(sent)
		panicIf(encoder.Decode(decryptor.DecryptNew(response), slots))
		client := time.Since(start) - serving
		for i, slot := range slots {
			rows[0][i], rows[1][i] = real(slot), imag(slot)
		}
		panicIf(output.Encode(map[string]any{"Rows": rows, "Server": serving.Seconds(), "Client": client.Seconds()}))
	}
}
